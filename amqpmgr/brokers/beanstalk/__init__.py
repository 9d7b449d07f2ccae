"""beanstalkd. No other package imports greenstalk."""
