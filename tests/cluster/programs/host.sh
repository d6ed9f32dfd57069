# A testbed's host: host.sh FOLDER NAME SSHD
# It keeps its namespaces until its input closes, as it does even if the tests are killed.
set -e
folder=$1 name=$2 sshd=$3
echo "$name" > /proc/sys/kernel/hostname
for file in "$folder"/etc/*; do mount --bind "$file" "/etc/${file##*/}"; done
mount -t tmpfs none /dev/shm
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd /run/sys
# Libraries look for interfaces in /sys/class/net, which belongs to the namespace that mounted it.
mount -t sysfs none /run/sys
for part in class/net devices/virtual/net; do mount --bind /run/sys/$part /sys/$part; done
ip link set lo up
ip link add docker0 type veth peer name container0
ip address add 172.17.0.1/16 dev docker0
ip link set docker0 up
ip link set container0 up
"$sshd" -D -E "$folder/$name.log" &
until [ -s /run/sshd.pid ]; do kill -0 $!; sleep 0.01; done
echo ready
read -r _ || kill $!
