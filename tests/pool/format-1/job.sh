echo "$1" >> ran
if [ "$1" = 3 ] && [ ! -e mended ]; then
    echo "seed 3 needs mending"
    exit 1
fi
echo "{\"score\": ${1}0}" >> "$ORCH_METRICS"
