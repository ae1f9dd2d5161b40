# Process 1 of the guest, in its first file system. It builds a root in memory and hands over to /job/init.
# Of the host's /etc, only what its programs cannot do without is copied, so none of its services starts.
share() {
	mkdir -p "$2"
	mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro "$1" "$2"
}
mkdir /new
mount -t tmpfs -o mode=755,size=90% root /new
cd /new
mkdir -p dev proc sys run root job usr var/lib var/log .usr/upper .usr/work
mkdir -m 1777 tmp var/tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
ln -s ../run var/run
share usr .usr/host
share kernel .usr/kernel
mount -t overlay -o lowerdir=/new/.usr/kernel:/new/.usr/host,upperdir=/new/.usr/upper,workdir=/new/.usr/work usr usr
cp -a /job/etc etc
number=0
while read -r folder; do
	share "folder$number" "/new$folder"
	number=$((number + 1))
done </job/folders
mount -t devtmpfs dev dev
mount -t proc proc proc
mount -t sysfs sys sys
mount -t tmpfs -o mode=755 run run
mount --move /job job
hostname guest
ip link set lo up
stty -F dev/ttyS1 -opost
exec switch_root /new /bin/sh -e /job/init
