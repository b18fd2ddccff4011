# Process 1 of a test node's namespaces, started in the cluster's folder.
busybox=$1 node_ip=$2 service_range=$3
shift 3  # The rest are the cgroup v1 hierarchies to mount.

"$busybox" hostname node
"$busybox" ip link set lo up
"$busybox" ip addr add "$node_ip/32" dev lo
"$busybox" ip route add "$service_range" dev lo src "$node_ip"

umount -l /sys
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
for hierarchy; do
    mkdir "/sys/fs/cgroup/${hierarchy#name=}"
    mount -t cgroup -o "$hierarchy" cgroup "/sys/fs/cgroup/${hierarchy#name=}"
done

# The default folders of containerd and the kubelet become private to this node.
mkdir -p var/lib var/log
mount --bind var/lib /var/lib
mount --bind var/log /var/log
mount -t tmpfs tmpfs /run

# Kernel settings that are shared with the machine become read-only, and the kubelet finds the
# values that it insists on in private files.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" > "$file"
    [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "$file" "/proc/sys/${setting%=*}"
done

mount --make-rshared /
touch node.ready
exec env --ignore-signal=CHLD sleep infinity  # Ignoring the signal reaps orphans.
