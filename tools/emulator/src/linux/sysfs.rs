//! The emulated parts of `/sys` and `/dev`. They are computed from the fabric at each look-up, so
//! they are always current and leave nothing on disk.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use ferroce_kernel_abi::rdma_cm::RDMA_USER_CM_ABI_VERSION;
use ferroce_kernel_abi::uverbs::IB_USER_VERBS_ABI_VERSION;
use rustix::fs::{MemfdFlags, Mode, OFlags};

use super::Kernel;
use super::descriptors::{self, File, Status};
use crate::fabric::{Device, GidKind, Port, State};
use crate::linux::uverbs::{UverbsFile, port_attributes};
use crate::{Errno, Result, require};

/// The trees that the emulator replaces.
const ROOTS: [&str; 4] =
    ["/sys/class/infiniband", "/sys/class/misc/rdma_cm", "/sys/class/infiniband_verbs", "/dev/infiniband"];
/// `IB_UVERBS_MAJOR` and `IB_UVERBS_BASE_MINOR` in core/uverbs_main.c.
const UVERBS_MAJOR: u32 = 231;
const UVERBS_FIRST_MINOR: u32 = 192;
/// rdma_cm is a miscellaneous device, whose minor number Linux picks.
const MISC_MAJOR: u32 = 10;
const RDMA_CM_MINOR: u32 = 122;

/// Whether an absolute path is in an emulated tree. It neither allocates nor locks.
pub fn is_emulated(path: &[u8]) -> bool {
    fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
        path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }
    let under = |root: &&str| {
        let mut rest = names(path);
        names(root.as_bytes()).all(|name| rest.next() == Some(name))
    };
    path.starts_with(b"/") && ROOTS.iter().any(under)
}

/// Opens a device node, given its minor number.
type Opener = fn(&'static Kernel, u32) -> Result<Arc<dyn File>>;

enum Node {
    Directory(Vec<String>),
    /// An attribute's text, or the error that reading it gives.
    Attribute(Result<String>),
    Device {
        major: u32,
        minor: u32,
        open: Opener,
    },
    ConnectionManager,
}

fn text(value: impl ToString) -> Option<Node> {
    Some(Node::Attribute(Ok(value.to_string())))
}

fn directory(names: impl IntoIterator<Item: ToString>) -> Option<Node> {
    Some(Node::Directory(names.into_iter().map(|name| name.to_string()).collect()))
}

/// Groups of four hexadecimal digits, as sysfs shows a GUID or a GID.
fn hex_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

pub(crate) fn uverbs_number(device: u8) -> libc::dev_t {
    libc::makedev(UVERBS_MAJOR, UVERBS_FIRST_MINOR + u32::from(device))
}

fn find(fabric: &State, path: &[&str]) -> Option<Node> {
    let nodes = || fabric.devices().map(|(index, _)| format!("uverbs{index}"));
    let by_node = |name: &str| fabric.devices().find(|(index, _)| format!("uverbs{index}") == name);
    match *path {
        ["dev", "infiniband"] => directory(nodes().chain(["rdma_cm".into()])),
        ["dev", "infiniband", "rdma_cm"] => Some(Node::ConnectionManager),
        ["sys", "class", "misc", "rdma_cm"] => directory(["abi_version", "dev"]),
        ["sys", "class", "misc", "rdma_cm", "abi_version"] => text(RDMA_USER_CM_ABI_VERSION),
        ["sys", "class", "misc", "rdma_cm", "dev"] => text(format!("{MISC_MAJOR}:{RDMA_CM_MINOR}")),
        ["dev", "infiniband", name] => Some(Node::Device {
            major: UVERBS_MAJOR,
            minor: UVERBS_FIRST_MINOR + u32::from(by_node(name)?.0),
            open: |kernel, minor| Ok(Arc::new(UverbsFile::open(kernel, (minor - UVERBS_FIRST_MINOR) as u8)?)),
        }),
        ["sys", "class", "infiniband_verbs"] => directory(nodes().chain(["abi_version".into()])),
        ["sys", "class", "infiniband_verbs", "abi_version"] => text(IB_USER_VERBS_ABI_VERSION),
        ["sys", "class", "infiniband_verbs", name, ref rest @ ..] => {
            let (index, device) = by_node(name)?;
            match *rest {
                [] => directory(["abi_version", "dev", "device", "ibdev"]),
                ["abi_version"] => text(device.model().identity().abi_version),
                ["dev"] => text(format!("{UVERBS_MAJOR}:{}", UVERBS_FIRST_MINOR + u32::from(index))),
                ["device", ref rest @ ..] => find_in_function(fabric, index, device, rest),
                ["ibdev"] => text(device.name.as_str()),
                _ => None,
            }
        }
        ["sys", "class", "infiniband"] => directory(fabric.devices().map(|(_, device)| device.name.as_str())),
        ["sys", "class", "infiniband", name, ref rest @ ..] => {
            let (index, device) = fabric.devices().find(|(_, device)| device.name.as_str() == name)?;
            find_in_device(fabric, index, device, rest)
        }
        _ => None,
    }
}

fn find_in_device(fabric: &State, index: u8, device: &Device, path: &[&str]) -> Option<Node> {
    let (identity, attributes) = (device.model().identity(), device.model().attributes().base);
    let firmware = attributes.fw_ver;
    match *path {
        [] => directory(
            "board_id device fw_ver hca_type hw_rev node_desc node_guid node_type ports sys_image_guid"
                .split(' '),
        ),
        ["board_id"] => text(format!("FERROCE_EMULATED_{}", identity.name.to_uppercase())),
        ["device", ref rest @ ..] => find_in_function(fabric, index, device, rest),
        ["fw_ver"] => text(format!("{}.{}.{}", firmware >> 32, firmware >> 16 & 0xffff, firmware & 0xffff)),
        ["hca_type"] => text(identity.hca_type),
        ["hw_rev"] => text(format!("{:#x}", attributes.hw_ver)),
        ["node_desc"] => text(format!("emulated {}", device.name.as_str())),
        ["node_guid" | "sys_image_guid"] => text(hex_groups(&device.guid)),
        ["node_type"] => text("1: CA"),
        ["ports"] => directory(1..=device.port_count),
        ["ports", number, ref rest @ ..] => {
            find_in_port(device, device.port(number.parse().ok()?).ok()?, rest)
        }
        _ => None,
    }
}

/// The PCI function behind a device.
fn find_in_function(fabric: &State, index: u8, device: &Device, path: &[&str]) -> Option<Node> {
    let (vendor, part) = device.model().identity().pci;
    let own = fabric.network.iter().filter(|(_, netdev)| netdev.port != 0 && netdev.device == index);
    let netdevs: Vec<_> = own.map(|(_, netdev)| netdev.name.as_str()).collect();
    match *path {
        [] => {
            directory(["device", "infiniband", "infiniband_verbs", "modalias", "net", "numa_node", "vendor"])
        }
        ["device"] => text(format!("{part:#06x}")),
        ["infiniband"] => directory([device.name.as_str()]),
        ["infiniband_verbs"] => directory([format!("uverbs{index}")]),
        ["infiniband", name] if name == device.name.as_str() => directory([""; 0]),
        ["infiniband_verbs", name] if name == format!("uverbs{index}") => directory([""; 0]),
        ["modalias"] => text(format!("pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd00000000bc02sc00i00")),
        ["net"] => directory(netdevs),
        ["net", name] if netdevs.contains(&name) => directory([""; 0]),
        ["numa_node"] => text(-1),
        ["vendor"] => text(format!("{vendor:#06x}")),
        _ => None,
    }
}

fn find_in_port(device: &Device, port: &Port, path: &[&str]) -> Option<Node> {
    let attributes = port_attributes(device, port);
    let gids = &port.gids[..device.gid_count(port)];
    let gid = |index: &str| gids.get(index.parse::<usize>().ok()?);
    let attribute = |value: Option<&str>| Some(Node::Attribute(value.map(String::from).ok_or(Errno::INVAL)));
    match *path {
        [] => directory(
            "cap_mask gid_attrs gids lid lid_mask_count link_layer phys_state pkeys rate sm_lid sm_sl state"
                .split(' '),
        ),
        ["cap_mask"] => text(format!("{:#010x}", attributes.port_cap_flags)),
        ["gid_attrs"] => directory(["ndevs", "types"]),
        ["gids"] | ["gid_attrs", "ndevs" | "types"] => directory(0..gids.len()),
        ["gids", index] => text(hex_groups(&gid(index)?.address)),
        ["gid_attrs", "ndevs", index] => {
            attribute(Some(gid(index)?.netdev.as_str()).filter(|name| !name.is_empty()))
        }
        ["gid_attrs", "types", index] => attribute(match gid(index)?.kind {
            GidKind::Empty => None,
            GidKind::InfiniBand | GidKind::RoceV1 => Some("IB/RoCE v1"),
            GidKind::RoceV2 => Some("RoCE v2"),
        }),
        ["lid"] => text(format!("{:#x}", attributes.lid)),
        ["lid_mask_count" | "sm_sl"] => text(0),
        ["link_layer"] => text(if port.infiniband { "InfiniBand" } else { "Ethernet" }),
        ["phys_state"] => text(if port.up { "5: LinkUp" } else { "3: Disabled" }),
        ["pkeys"] => directory(0..attributes.pkey_tbl_len),
        ["pkeys", index] => {
            match index.parse::<u16>().ok().filter(|&index| index < attributes.pkey_tbl_len)? {
                0 => text("0xffff"),
                _ => text("0x0000"),
            }
        }
        ["rate"] => text(device.model().identity().rate.text),
        ["sm_lid"] => text(format!("{:#x}", attributes.sm_lid)),
        ["state"] => text(if port.up { "4: ACTIVE" } else { "1: DOWN" }),
        _ => None,
    }
}

/// An open directory of an emulated tree.
pub struct Directory {
    /// Its absolute path.
    pub path: String,
    /// Its entries.
    pub names: Vec<String>,
    /// How many entries `readdir` has given.
    pub position: AtomicUsize,
    status: Status,
}

impl File for Directory {
    fn status(&self) -> Option<Status> {
        Some(self.status)
    }
}

impl Kernel {
    fn look_up(&'static self, path: &str) -> Result<(Node, Status)> {
        let mut names = Vec::new();
        for name in path.split('/') {
            match name {
                "" | "." => {}
                ".." => drop(names.pop()),
                name => names.push(name),
            }
        }
        let node = find(&self.lock()?.fabric, &names).ok_or(Errno::NOENT)?;
        let (mode, device) = match node {
            Node::Directory(_) => (libc::S_IFDIR | 0o555, 0),
            Node::Attribute(_) => (libc::S_IFREG | 0o444, 0),
            Node::Device { major, minor, .. } => (libc::S_IFCHR | 0o666, libc::makedev(major, minor)),
            Node::ConnectionManager => (libc::S_IFCHR | 0o666, libc::makedev(MISC_MAJOR, RDMA_CM_MINOR)),
        };
        let mut hasher = DefaultHasher::new();
        names.hash(&mut hasher);
        Ok((node, Status { mode, device, inode: hasher.finish() >> 1 }))
    }

    /// `stat`, on a path in an emulated tree.
    pub fn status(&'static self, path: &str) -> Result<Status> {
        Ok(self.look_up(path)?.1)
    }

    /// `open`, on a path in an emulated tree.
    pub fn open_path(&'static self, path: &str, flags: OFlags) -> Result<RawFd> {
        let (node, status) = self.look_up(path)?;
        let (inherited, reading) =
            (flags & (OFlags::CLOEXEC | OFlags::NONBLOCK), !flags.intersects(OFlags::RWMODE));
        require(matches!(node, Node::Directory(_)) || !flags.contains(OFlags::DIRECTORY), Errno::NOTDIR)?;
        match node {
            Node::Directory(names) => {
                require(reading, Errno::ISDIR)?;
                // It must be a real directory, and one in which a call that we do not see can do no harm.
                let real = rustix::fs::open(
                    "/proc/thread-self/fdinfo",
                    inherited | OFlags::DIRECTORY,
                    Mode::empty(),
                )?;
                let directory = Directory { path: path.into(), names, position: AtomicUsize::new(0), status };
                Ok(descriptors::install(real, Arc::new(directory)))
            }
            Node::Attribute(value) => {
                require(reading, Errno::ACCESS)?;
                let closing =
                    if flags.contains(OFlags::CLOEXEC) { MemfdFlags::CLOEXEC } else { MemfdFlags::empty() };
                let file = rustix::fs::memfd_create("ferroce-sysfs", closing)?;
                rustix::io::pwrite(&file, (value? + "\n").as_bytes(), 0)?;
                Ok(file.into_raw_fd())
            }
            Node::ConnectionManager => super::cm::ChannelFile::open(self, flags, status),
            Node::Device { minor, open, .. } => {
                let real = rustix::fs::open("/dev/null", inherited | OFlags::RDWR, Mode::empty())?;
                Ok(descriptors::install(real, open(self, minor)?))
            }
        }
    }
}
