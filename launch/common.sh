# shellcheck shell=bash
# Shared by the launchers. They also run on macOS, so they keep to bash 3.2.

dry_run=false

say() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
}

refuse() {
  say "$*"
  exit 2
}

require_count() {
  local option=$1 value=$2 minimum=$3
  if [[ ! $value =~ ^(0|[1-9][0-9]*)$ ]] || ((value < minimum)); then
    refuse "$option needs a whole number, $minimum or more, not '$value'."
  fi
}

# Takes the one option that may be repeated, then the script's arguments and the trainer's.
refuse_repeats() {
  local repeatable=$1 word option seen=' '
  shift
  for word in "$@"; do
    option=${word%%=*}
    if [[ $word == -- ]]; then
      seen=' '
    elif [[ $option == --?* && $option != "$repeatable" ]]; then
      [[ $seen != *" $option "* ]] || refuse "$option is given twice. Give it once."
      seen+="$option "
    fi
  done
}

require_program() {
  $dry_run || command -v "$1" >/dev/null || refuse "Cannot find '$1'. $2"
}

# Prints the arguments as one command line for any POSIX shell; printf %q needs bash to read it.
quote() {
  local word separator='' plain='^[A-Za-z0-9_./:=@,+-]+$' apostrophe="'" escaped="'\"'\"'"
  for word in "$@"; do
    [[ $word =~ $plain ]] || word=$apostrophe${word//$apostrophe/$escaped}$apostrophe
    printf '%s%s' "$separator" "$word"
    separator=' '
  done
  echo
}

execute() {
  if $dry_run; then quote "$@"; else "$@"; fi
}
