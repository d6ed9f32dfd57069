# Runs a command with what machines have in common that were restored from one snapshot of a running
# one. It needs a mount namespace of its own.
set -e
mount -t tmpfs none /proc
mkdir -p /proc/sys/kernel/random /proc/self/ns
echo one-boot > /proc/sys/kernel/random/boot_id
ln -s /etc/os-release /proc/self/ns/net
exec "$@"
