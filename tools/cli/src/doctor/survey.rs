//! What sysfs, the device nodes and libibverbs say. It judges nothing.

use std::ffi::CString;
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use ferroce_kernel_abi::gid::{GidKind, preference};
use serde::{Deserialize, Serialize};

use super::library::{Driver, Libibverbs, entries, file_name, provider_name};
use super::network::Netdev;

const CAP_IPC_LOCK: u32 = 14;

#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub libibverbs: Option<Libibverbs>,
    /// Why libibverbs could not be loaded.
    pub libibverbs_fault: Option<String>,
    pub drivers: Vec<Driver>,
    /// RLIMIT_MEMLOCK, or None if it is unlimited.
    pub locked_memory_bytes: Option<u64>,
    /// The process has CAP_IPC_LOCK, which lifts RLIMIT_MEMLOCK.
    pub may_lock_any_amount: bool,
    pub rdma_cm: Node,
    pub devices: Vec<Device>,
}

#[derive(Serialize, Deserialize)]
pub struct Node {
    pub path: PathBuf,
    /// The node's permissions in octal, or None if it does not exist.
    pub mode: Option<String>,
    /// Whether this user may read and write it.
    pub usable: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub board: String,
    pub firmware: String,
    /// The device's `uverbs` node. None if the kernel's `ib_uverbs` is not loaded.
    pub node: Option<Node>,
    /// The provider that a program gets without `ferroce run`.
    pub provider: Choice,
    pub provider_under_ferroce_run: Choice,
    pub ports: Vec<Port>,
}

/// Which provider takes a device, if one does, and why.
#[derive(Serialize, Deserialize, Default)]
pub struct Choice {
    pub name: Option<String>,
    pub library: Option<PathBuf>,
    pub why: String,
}

#[derive(Serialize, Deserialize)]
pub struct Port {
    pub number: u8,
    pub link_layer: String,
    pub state: String,
    pub rate: String,
    /// The active MTU, if the device could be opened.
    pub mtu: Option<u32>,
    pub netdevs: Vec<Netdev>,
    pub gid_table_length: usize,
    pub gids: Vec<Gid>,
    pub recommended_gid_index: Option<u32>,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Gid {
    pub index: u32,
    pub address: IpAddr,
    /// `RoCE v1`, `RoCE v2` or `InfiniBand`. None if the kernel will not tell.
    pub version: Option<String>,
    pub netdev: Option<String>,
}

/// The text of a file in sysfs. It is empty if the file cannot be read.
pub fn attribute(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

impl Node {
    fn at(name: &str) -> Self {
        let path = Path::new("/dev/infiniband").join(name);
        let c_path = CString::new(path.as_os_str().as_encoded_bytes()).unwrap_or_default();
        // SAFETY: the path is a C string. An emulated node is known only to the C library.
        let usable = unsafe { libc::access(c_path.as_ptr(), libc::R_OK | libc::W_OK) } == 0;
        Self {
            mode: fs::metadata(&path).ok().map(|status| format!("{:04o}", status.mode() & 0o777)),
            usable,
            path,
        }
    }
}

impl Gid {
    pub fn kind(&self) -> Option<GidKind> {
        let kinds = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];
        kinds.into_iter().find(|kind| Some(kind.to_string()) == self.version)
    }

    /// Orders GIDs for the recommendation: the greatest is the best.
    pub fn rank(&self) -> Option<impl Ord + use<>> {
        Some(preference(self.kind()?, self.address, self.index))
    }

    fn read(port: &Path, index: u32, is_ethernet: bool) -> Option<Self> {
        let read = |table: &str| {
            Some(attribute(port.join(table).join(index.to_string()))).filter(|it| !it.is_empty())
        };
        let address: Ipv6Addr = read("gids")?.parse().ok()?;
        // An unused entry of an InfiniBand port still has the subnet's prefix.
        if address.is_unspecified() || !is_ethernet && address.to_bits() as u64 == 0 {
            return None;
        }
        let kind = read("gid_attrs/types").map(|kind| match &*kind {
            _ if !is_ethernet => GidKind::InfiniBand,
            "RoCE v2" => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        });
        let version = kind.map(|kind| kind.to_string());
        Some(Self { index, address: address.to_canonical(), version, netdev: read("gid_attrs/ndevs") })
    }
}

impl Port {
    fn read(path: &Path, context: Option<&ferroce_verbs::Context>) -> Option<Self> {
        let (number, link_layer) = (file_name(path).parse().ok()?, attribute(path.join("link_layer")));
        let gid_table_length = entries(path.join("gids")).len();
        let gids: Vec<_> = (0..gid_table_length as u32)
            .filter_map(|index| Gid::read(path, index, link_layer == "Ethernet"))
            .collect();
        let best = gids.iter().filter(|gid| gid.kind().is_some()).max_by_key(|gid| gid.rank());
        Some(Self {
            number,
            // The file reads "4: ACTIVE".
            state: attribute(path.join("state")).rsplit(' ').next()?.to_lowercase(),
            rate: attribute(path.join("rate")),
            mtu: context
                .and_then(|context| context.query_port(number).ok())
                .map(|port| 128 << port.active_mtu),
            netdevs: Vec::new(),
            recommended_gid_index: best.map(|gid| gid.index),
            link_layer,
            gid_table_length,
            gids,
        })
    }

    pub fn is_active(&self) -> bool {
        self.state == "active"
    }

    pub fn recommended(&self) -> Option<&Gid> {
        self.gids.iter().find(|gid| Some(gid.index) == self.recommended_gid_index)
    }

    /// The netdevs that the port's GIDs belong to.
    pub fn netdev_names(&self) -> std::collections::BTreeSet<String> {
        self.gids.iter().filter_map(|gid| gid.netdev.clone()).collect()
    }
}

impl Choice {
    fn nobody(why: impl Into<String>) -> Self {
        Self { why: why.into(), ..Self::default() }
    }

    fn of(
        opened: Option<&io::Result<ferroce_verbs::Context>>,
        node: Option<&Node>,
        drivers: &[Driver],
    ) -> Self {
        let library = match (opened, node) {
            (_, None) => return Self::nobody("the kernel offers no verbs interface for it"),
            (_, Some(Node { usable: false, .. })) => return Self::nobody("its device node cannot be opened"),
            (None, _) => return Self::nobody("no provider that libibverbs has loaded recognises it"),
            (Some(Err(error)), _) => return Self::nobody(format!("its provider cannot open it: {error}")),
            (Some(Ok(context)), _) => context.provider_path().unwrap_or_default(),
        };
        let name = provider_name(&library);
        let lists = |variable: &&str| {
            let value = env::var(variable).unwrap_or_default();
            value.split([':', ';', ' ']).any(|item| provider_name(Path::new(item)) == name)
        };
        let by_variable = ["LD_PRELOAD", "RDMAV_DRIVERS", "IBV_DRIVERS"].into_iter().find(lists);
        let why = match (by_variable, drivers.iter().find(|driver| driver.provider() == name)) {
            (Some(variable), _) => format!("{variable} names it, so it is asked first"),
            (_, Some(driver)) => format!("{} names it", driver.named_by.display()),
            _ => "it was loaded already".into(),
        };
        Self { name: Some(name), library: Some(library), why }
    }

    /// Whether ferroce gave a reason to leave the device to the stock providers.
    pub fn ferroce_stands_aside(&self) -> bool {
        self.why.starts_with("ferroce is standing aside")
    }

    pub fn is_ferroce(&self) -> bool {
        self.name.as_deref() == Some("ferroce")
    }
}

impl Survey {
    pub fn take() -> Self {
        let listed = ferroce_verbs::devices().unwrap_or_default();
        let library = Libibverbs::find();
        let drivers = library.as_ref().map(Libibverbs::drivers).unwrap_or_default();
        let devices = entries("/sys/class/infiniband").into_iter().map(|path| {
            let name = file_name(&path);
            let uverbs = entries("/sys/class/infiniband_verbs")
                .into_iter()
                .find(|it| attribute(it.join("ibdev")) == name);
            let node = uverbs.map(|uverbs| Node::at(&file_name(&uverbs)));
            let opened = listed.iter().find(|device| device.name() == name).map(|device| device.open());
            let context = opened.as_ref().and_then(|opened| opened.as_ref().ok());
            Device {
                board: attribute(path.join("board_id")),
                firmware: attribute(path.join("fw_ver")),
                provider: Choice::of(opened.as_ref(), node.as_ref(), &drivers),
                provider_under_ferroce_run: Choice::default(),
                ports: entries(path.join("ports"))
                    .iter()
                    .filter_map(|port| Port::read(port, context))
                    .collect(),
                name,
                node,
            }
        });
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the structure is ours. An emulated limit is known only to the C library.
        unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
        Self {
            devices: devices.collect(),
            drivers,
            libibverbs_fault: library.as_ref().err().map(|error| format!("{error:#}")),
            libibverbs: library.ok(),
            locked_memory_bytes: (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur),
            may_lock_any_amount: may_lock_any_amount(),
            rdma_cm: Node::at("rdma_cm"),
        }
    }

    /// Adds what a survey with ferroce preloaded found, and printed.
    pub fn add_ferroce_run(&mut self, outcome: anyhow::Result<(Self, String)>) {
        let (others, remarks) = match outcome {
            Ok((survey, remarks)) => (survey.devices, remarks),
            Err(error) => (Vec::new(), format!("{error:#}")),
        };
        let mut others: std::collections::HashMap<_, _> =
            others.into_iter().map(|it| (it.name.clone(), it)).collect();
        for device in &mut self.devices {
            let Some(other) = others.remove(&device.name) else {
                device.provider_under_ferroce_run = Choice::nobody(&remarks);
                continue;
            };
            let (mut choice, own) = (other.provider, format!("{}: ", device.name));
            let said = remarks.lines().filter_map(|line| line.strip_prefix("ferroce: "));
            let mut said = said.filter(|line| line.starts_with(&own) || line.starts_with("standing aside"));
            if choice.is_ferroce() {
                choice.why = "it is preloaded, and has a back end for this device".into();
            } else if let Some(reason) = said.next() {
                choice.why = format!("ferroce is {}", reason.trim_start_matches(&own).trim_end_matches('.'));
            } else if choice.name.is_some() {
                choice.why = "ferroce has no back end for this device".into();
            }
            device.provider_under_ferroce_run = choice;
            for (port, seen) in device.ports.iter_mut().zip(other.ports) {
                port.mtu = port.mtu.or(seen.mtu);
            }
        }
    }
}

/// CAP_IPC_LOCK counts only in the machine's first user namespace, which maps every id.
fn may_lock_any_amount() -> bool {
    let status = attribute("/proc/self/status");
    let effective =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    effective.is_some_and(|all| all >> CAP_IPC_LOCK & 1 != 0)
        && attribute("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}
