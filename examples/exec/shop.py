"""A shell script gets retries and dead letters. The empty message goes to labels.dead."""

from amqpmgr import Client

if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        client.publish_many("labels", ["parcel 1", ""])
