# shellcheck shell=sh
# The filter process where the tool cannot run. Ciphertext passes through both ways, and plaintext never enters git.
data=$(mktemp) || exit
trap 'rm -f "$data"' EXIT

# receive: read git's packets up to the next flush into $data. Only dd reads no further than it is told to.
receive() {
    : >"$data"
    goal=0 have=0
    while size=$(dd bs=1 count=4 2>/dev/null) && [ "$size" != 0000 ]; do
        [ -n "$size" ] || exit 0
        goal=$((goal + 0x$size - 4))
        while [ $have -lt $goal ]; do
            dd bs=$((goal - have)) count=1 2>/dev/null >>"$data"
            before=$have have=$(($(wc -c <"$data")))
            [ $have != $before ] || exit
        done
    done
}

send() {
    printf '0013status=success\n0000'
    left=$(($(wc -c <"$data"))) block=0
    while [ $left -gt 0 ]; do
        printf %04x $((left < 65516 ? left + 4 : 65520))
        dd if="$data" bs=65516 skip=$block count=1 2>/dev/null
        left=$((left - 65516)) block=$((block + 1))
    done
    printf 00000000
}

is_encrypted() {
    [ "$(dd if="$data" bs=7 count=1 2>/dev/null | tr '\000' 0)" = 0AGSYNC ]
}

receive
printf '0016git-filter-server\n000eversion=2\n0000'
receive
printf '0015capability=clean\n0016capability=smudge\n0000'
while receive; do
    file=$(sed -n 's/^pathname=//p' "$data") cleaning=$(sed -n '/^command=clean$/p' "$data")
    receive
    case $cleaning:$file in
    ?*:.agent_sync/sessions/*/*.jsonl) is_encrypted || git cat-file blob ":0:$file" >"$data" 2>/dev/null ;;
    esac
    if [ -z "$cleaning" ] || is_encrypted; then
        send
    else
        explain
        printf '0011status=error\n0000'
    fi
done
