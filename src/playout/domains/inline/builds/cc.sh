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

# Starting clang takes longer than all the rest, so its version is remembered for as long as its file is the same.
find_version() {
  compiler=$(command -v "$1") && file=$(ls -Lli "$compiler") || return
  note=${XDG_CACHE_HOME:-$HOME/.cache}/playout/versions/${compiler##*/}
  { read -r version && IFS= read -r noted; } <"$note" && [ "$noted" = "$file" ] && return
  version=$("$compiler" -dumpversion) || return
  version=${version%%[!0-9.]*}
  mkdir -p "${note%/*}" && printf '%s\n' "$version" "$file" >"$note.$$" && mv "$note.$$" "$note"
  return 0
}

# The answers go to clang's standard input, and then zeros without end: it would spin if they ran out.
# Its questions are hashed. If they are not those that were answered when tuning, a header or a flag differs.
replay() {
  compiler=$1
  shift
  for option in -enable-ml-inliner=release "-inliner-interactive-channel-base=$scratch/channel"; do
    if [ "$compiles" ]; then set -- -mllvm "$option" "$@"; else set -- -Xlinker -mllvm -Xlinker "$option" "$@"; fi
  done
  case $compiles$lto in
  thin) set -- "$@" -Wl,--thinlto-jobs=1,--thinlto-cache-dir= ;;
  full) set -- "$@" -Wl,-mllvm,-enable-module-inliner ;;
  esac
  asked=$(cat "$answers" /dev/zero 2>/dev/null | {
    CCACHE_DISABLE=1 "$compiler" "$@" 3>&1 >"$scratch/stdout" 2>"$scratch/stderr" || echo failed
  } | sha256sum)
  case $asked in "${answers##*-}"*) ;; *) return 1 ;; esac
  [ ! -s "$scratch/stdout" ] || cat "$scratch/stdout"
  [ ! -s "$scratch/stderr" ] || cat "$scratch/stderr" >&2
}

previous='' compiles='' other='' level='' flags='' source='' lto='' output=a.out key=none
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

reason="it was not tuned, or not with this text, these flags and this compiler" scratch=
for answers in "$here/answers/${key%????????????????????????????????  -}"-*; do
  [ -f "$answers" ] || break
  if [ ! "$scratch" ]; then
    scratch=$(mktemp -d) || break
    trap 'rm -rf "$scratch"' EXIT
    trap 'exit 130' HUP INT TERM
    ln -s /dev/stdin "$scratch/channel.in" || break
    ln -s /dev/fd/3 "$scratch/channel.out" || break
  fi
  replay "$@" && { say "${source:-$output}: replayed"; exit 0; }
  reason="its code has changed since it was tuned"
done
[ ! "$scratch" ] || rm -rf "$scratch"
[ "$key" = none ] || say "${source:-$output}: plain, because $reason"
exec ${cache:+"$cache"} "$@"
