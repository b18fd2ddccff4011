#!/bin/sh
# An algorithm in plain shell: the ten commonest words of the parameter `text`.
set -eu

nexus() { curl --silent --show-error --fail --retry 30 --retry-delay 1 --retry-connrefused "$@"; }

payload=$(nexus "$NEXUS_PAYLOAD_URL")
text=$(printf '%s' "$payload" | tr -d '\n' | sed -nE 's/.*"text" *: *"(([^"\\]|\\.)*)".*/\1/p')
if [ -z "$text" ]; then
    echo "Give some text to count: -p text='...'" >&2
    exit 2
fi

printf '%s\n' "$text" | sed -E 's/\\(u....|.)/ /g' | tr '[:upper:]' '[:lower:]' | tr -s '[:space:][:punct:]' '\n' |
    grep . | sort | uniq -c | sort -k1,1nr -k2 | awk 'NR <= 10 { print $2, $1 }' |
    nexus --request PUT --header 'Content-Type: text/plain' --data-binary @- "$NEXUS_RESULT_URL"
