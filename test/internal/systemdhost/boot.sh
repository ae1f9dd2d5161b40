# Process 1 of fresh namespaces: boot.sh DISK NAME ADDRESS. It ends as systemd.
set -eu
disk=${1:?} root=$1/root
mount --make-rprivate /
hostname "$2"
ip link set lo up
ip link add eth0 up type veth peer name nowhere
ip link set nowhere up
ip address add "$3/24" dev eth0
ip route add default via "${3%.*}.1"

mount --bind "$root" "$root"
for folder in /usr /var/lib/dpkg; do
	mkdir -p "$root$folder" "$disk/upper$folder" "$disk/work$folder"
	mount -t overlay -o "lowerdir=$folder,upperdir=$disk/upper$folder,workdir=$disk/work$folder" overlay "$root$folder"
done
fresh() {
	mkdir -p "$root$2"
	mount -t "$1" -o "$3" "$1" "$root$2"
}
fresh tmpfs /run mode=755
fresh tmpfs /tmp mode=1777
# The stock boot would set up a kernel and devices that are not this host's alone.
for folder in /usr/lib/systemd/system/*.target.wants /usr/lib/systemd/system-generators; do
	fresh tmpfs "$folder" mode=755
done

fresh proc /proc nosuid
mount --bind -o ro "$root/proc/sys" "$root/proc/sys"
mount --bind /proc/sys/net "$root/proc/sys/net"
# Upstream's kubelet sets these if it finds other values, and they are the whole machine's.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 kernel/keys/root_maxkeys=1000000 \
	kernel/keys/root_maxbytes=25000000 "kernel/random/boot_id=$(cat /proc/sys/kernel/random/uuid)"; do
	name=${setting%=*}
	echo "${setting#*=}" >"$root/run/sysctl-${name##*/}"
	[ ! -e "/proc/sys/$name" ] || mount --bind "$root/run/sysctl-${name##*/}" "$root/proc/sys/$name"
done

fresh sysfs /sys nosuid
mount -o remount,bind,ro "$root/sys"
[ -e /sys/fs/cgroup/cgroup.controllers ] || fresh tmpfs /sys/fs/cgroup mode=755
grep -E '^\S+ /sys/fs/cgroup\S* cgroup' /proc/mounts | while read -r _ folder kind options _; do
	[ "$kind" = cgroup ] || options=rw
	fresh "$kind" "$folder" "$(echo "$options" | sed 's/,release_agent=[^,]*//')"
done
[ -e /sys/fs/cgroup/cgroup.controllers ] || mount -o remount,ro "$root/sys/fs/cgroup"

fresh tmpfs /dev mode=755
fresh devpts /dev/pts newinstance,ptmxmode=666
fresh tmpfs /dev/shm mode=1777
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty "$root/dev/"
ln -s pts/ptmx "$root/dev/ptmx"
ln -s null "$root/dev/kmsg"
touch "$root/dev/console" "$root/var/log/console.log"
mount --bind "$root/var/log/console.log" "$root/dev/console"

cd "$root"
pivot_root . .
umount -l .
cd /
mount --make-rshared /
exec env -i container=kermo /usr/lib/systemd/systemd --unit=multi-user.target
