#!/bin/sh
# A warm runner in plain shell. It takes one run at a time, and factorises its parameter `number`.
set -eu

factorise() {
    awk -v n="$1" 'BEGIN {
        if (n !~ /^[0-9]+$/ || n < 2 || n > 1e12) { print "Give a whole number from 2 to 10^12."; exit 1 }
        for (p = 2; p * p <= n; p++) while (n % p == 0) { found = found sprintf("%.0f,", p); n /= p }
        if (n > 1) found = found sprintf("%.0f,", n)
        print "[" substr(found, 1, length(found) - 1) "]"
    }'
}

sequence=0 reports='[]' failures=0
while :; do
    sequence=$((sequence + 1))
    request="{\"sequence\": $sequence, \"reports\": $reports, \"take\": 1, \"wait\": 30}"
    # The report is kept until the server has answered, so a restart of the server loses nothing.
    if ! reply=$(printf '%s' "$request" | curl --silent --show-error --fail --max-time 60 --data-binary @- "$NEXUS_WORK_URL"); then
        failures=$((failures + 1))
        [ "$failures" -lt 600 ] || exit 1
        sleep 1
        continue
    fi
    reports='[]' failures=0
    [ "$(printf '%s' "$reply" | jq .exit)" = false ] || exit 0
    run=$(printf '%s' "$reply" | jq --compact-output '.runs[0] // empty')
    [ -n "$run" ] || continue

    number=$(printf '%s' "$run" | jq '.payload // "{}" | fromjson | .number | numbers')
    if text=$(factorise "$number"); then outcome='{result: $text}'; else outcome='{error: {cause: $text}}'; fi
    reports=$(printf '%s' "$run" | jq --compact-output --arg text "$text" "[{id, attempt} + $outcome]")
done
