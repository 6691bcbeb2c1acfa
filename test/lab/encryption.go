package lab

// QuickCryptsetup is a script for AtBoot. It cheapens the key derivation, which takes an emulator many seconds.
const QuickCryptsetup = `cat >/usr/local/bin/cryptsetup <<'END'
#!/bin/sh
[ "$1" != luksFormat ] || set -- "$@" --pbkdf-memory 32 --luks2-keyslots-size 1M
[ "$1" != luksAddKey ] || set -- "$@" --pbkdf-memory 32
exec /usr/sbin/cryptsetup "$@"
END
chmod +x /usr/local/bin/cryptsetup`
