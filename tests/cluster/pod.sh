# A stand-in for a container's start: pod.sh FILES NAME DIRECTORY COMMAND...
# Run in new mount and UTS namespaces. The tree FILES is laid over this machine's, for the pod alone.
set -e
files=$1
echo "$2" > /proc/sys/kernel/hostname
directory=$3
shift 3
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd /run/upper /run/work
mount -t overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work none /etc
# The image's ssh is as its packages leave it, whatever this machine has changed.
rm -rf /etc/ssh/ssh_config.d /etc/ssh/sshd_config.d
cp /usr/share/openssh/sshd_config /etc/ssh/
cp -r --remove-destination "$files"/etc/. /etc/
if [ -d "$files/config" ]; then mkdir -p /etc/mpi && mount --bind "$files/config" /etc/mpi; fi
mount --bind "$files/srv" /srv
cd "$directory"
exec "$@"
