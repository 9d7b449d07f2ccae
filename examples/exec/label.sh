body=$(cat)
[ -n "$body" ] || exit 65  # no retry would help
echo "$AMQPMGR_QUEUE got $body"
