read -r number fate
outcome=done code=0
[ "$fate" = retry ] && [ "$AMQPMGR_ATTEMPT" = 1 ] && outcome=failed code=1
[ "$fate" = reject ] && code=65
echo "$number $outcome $PPID $(date +%s.%N)" >> runs
echo "handled $number"
exit $code
