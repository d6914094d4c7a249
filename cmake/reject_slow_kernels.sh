#!/bin/sh
# Runs a compiler, and fails if ptxas serialised wgmma or ignored setmaxnreg. It reports both as
# information, which -Werror lets through.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *'Potential Performance Loss'* | *'warpgroup.wait is injected'* | *"'setmaxnreg' ignored"*)
    echo 'error: ptxas weakened a kernel; see above' >&2
    exit 1 ;;
esac
exit $status
