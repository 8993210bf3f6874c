#!/bin/sh
# cc COMPILER ARGUMENTS...: compile or link with the inlining decisions in the folder beside this file.
#
# Written by `playout inline export`. It needs Linux, sha256sum, and the clang that the decisions were tuned
# with. Any command that it has no decisions for runs as given. Set PLAYOUT_VERBOSE=1 to be told which.

case $0 in */*) here=${0%/*} ;; *) here=. ;; esac
[ $# -gt 0 ] || { echo "usage: $0 COMPILER ARGUMENTS..." >&2; exit 2; }
cache=
case ${1##*/} in ccache | sccache) cache=$1 && shift ;; esac

say() { [ "${PLAYOUT_VERBOSE:-0}" = 0 ] || printf '%s: %s\n' "$0" "$1" >&2; }

read_word() {
  case $previous in
  -o) output=$1 ;;
  -MF | -MT | -MQ | -include) ;;
  *)
    case $1 in
    -c) compiles=1 ;;
    -E | -S | -M | -MM | '-###' | -fsyntax-only) other=1 ;;
    -O*) level=$1 ;;
    -o?*) output=${1#-o} ;;
    -*/* | -*diagnostics* | -*ansi-escape* | -*prefix-map* | -ftime-* | -fproc-*) ;;
    -[fm]* | --target=*) flags="$flags $1" ;;
    -*) ;;
    *.[cCi] | *.cc | *.cp | *.cpp | *.CPP | *.cxx | *.CXX | *.c++ | *.ii) source=$1 ;;
    esac
    case $1 in -flto=thin) lto=thin ;; -flto | -flto=*) lto=full ;; -fno-lto) lto= ;; esac
    ;;
  esac
  previous=$1
}

# Each process that is started shows in the time of a small compile. So the channel's two links are made once,
# and clang's version is remembered for as long as its file is the same.
find_state() {
  state=${XDG_CACHE_HOME:-$HOME/.cache}/playout/export fleeting=
  [ -w "$state" ] || { mkdir -p "$state" && [ -w "$state" ]; } || { state=$(mktemp -d) && fleeting=$state; } || return
  [ -L "$state/channel.in" ] || ln -s /dev/stdin "$state/channel.in"
  [ -L "$state/channel.out" ] || ln -s /dev/fd/3 "$state/channel.out"
  [ -L "$state/channel.in" ] && [ -L "$state/channel.out" ]
}

clean_up() { [ ! "$printed$fleeting" ] || rm -rf ${printed:+"$printed.1" "$printed.2"} ${fleeting:+"$fleeting"}; }

find_version() {
  find_state && compiler=$(command -v "$1") && file=$(ls -Lli "$compiler") || return
  note=$state/version-of-${compiler##*/}
  { read -r version && IFS= read -r noted; } <"$note" && [ "$noted" = "$file" ] && return
  version=$("$compiler" -dumpversion) || return
  version=${version%%[!0-9.]*}
  printf '%s\n' "$version" "$file" >"$note.$$" && mv "$note.$$" "$note"
  return 0
}

# The answers go to clang's standard input, and then zeros without end: it would spin if they ran out.
# Its questions are hashed. If they are not those that were answered when tuning, a header or a flag differs.
replay() {
  compiler=$1
  shift
  for option in -enable-ml-inliner=release "-inliner-interactive-channel-base=$state/channel"; do
    if [ "$compiles" ]; then set -- -mllvm "$option" "$@"; else set -- -Xlinker -mllvm -Xlinker "$option" "$@"; fi
  done
  case $compiles$lto in
  thin) set -- "$@" -Wl,--thinlto-jobs=1,--thinlto-cache-dir= ;;
  full) set -- "$@" -Wl,-mllvm,-enable-module-inliner ;;
  esac
  asked=$(cat "$answers" /dev/zero 2>/dev/null | {
    CCACHE_DISABLE=1 "$compiler" "$@" 3>&1 >"$printed.1" 2>"$printed.2" || echo failed
  } | sha256sum)
  case $asked in "${answers##*-}"*) ;; *) return 1 ;; esac
  [ ! -s "$printed.1" ] || cat "$printed.1"
  [ ! -s "$printed.2" ] || cat "$printed.2" >&2
}

previous='' compiles='' other='' level='' flags='' source='' lto='' output=a.out key=none printed='' fleeting=''
trap clean_up EXIT
trap 'exit 130' HUP INT TERM
set -f
for word; do
  case $word in
  @*) for inner in $(tr -d "\"'" 2>/dev/null <"${word#@}"); do read_word "$inner"; done ;;
  *) read_word "$word" ;;
  esac
done
set +f

if [ "$other" ]; then
  :
elif [ "$compiles" ] && [ -f "$source" ] && find_version "$1" 2>/dev/null; then
  key=$({ printf '%s\n' "$version$flags $level" && cat <"$source"; } | sha256sum)
elif [ ! "$compiles$source" ] && [ "$lto" ] && find_version "$1" 2>/dev/null; then
  key=$(printf '%s\n%s' "$version$flags " "${output##*/}" | sha256sum)
fi

reason="it was not tuned, or not with this text, these flags and this compiler"
for answers in "$here/answers/${key%????????????????????????????????  -}"-*; do
  [ -f "$answers" ] || break
  printed=$state/printed-$$
  replay "$@" && { say "${source:-$output}: replayed"; exit 0; }
  reason="its code has changed since it was tuned"
done
clean_up
[ "$key" = none ] || say "${source:-$output}: plain, because $reason"
exec ${cache:+"$cache"} "$@"
