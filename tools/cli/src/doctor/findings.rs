//! What is wrong, and which GID to use.

use std::net::IpAddr;

use ferroce_kernel_abi::gid::GidKind;
use serde::Serialize;

use super::network::{Network, Peer, is_link_local};
use super::render::size;
use super::survey::{Device, Gid, Node, Port, Survey};

/// The default RLIMIT_MEMLOCK of older systems. A few small queues use it up.
const USELESS_LOCKED_MEMORY: u64 = 64 << 10;

#[derive(Serialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// RDMA cannot work.
    Error,
    Warning,
    Note,
}

#[derive(Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub what: String,
    pub remedy: String,
}

impl Finding {
    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

#[derive(Serialize)]
pub struct Recommendation {
    pub device: String,
    pub port: u8,
    pub gid: Gid,
    pub to: Option<IpAddr>,
    /// The options and variables that select this GID in common programs.
    pub settings: Vec<Setting>,
}

#[derive(Serialize)]
pub struct Setting {
    pub program: &'static str,
    pub text: String,
}

impl Recommendation {
    fn new((device, port, gid): (&Device, &Port, &Gid), to: Option<IpAddr>) -> Self {
        let (name, port, index) = (&device.name, port.number, gid.index);
        let settings = [
            ("rdma-core examples", format!("-d {name} -i {port} -g {index}")),
            ("perftest", format!("-d {name} -i {port} -x {index}")),
            ("NCCL", format!("NCCL_IB_HCA=={name}:{port} NCCL_IB_GID_INDEX={index}")),
            ("UCX", format!("UCX_NET_DEVICES={name}:{port} UCX_IB_GID_INDEX={index}")),
        ];
        let settings = settings.map(|(program, text)| Setting { program, text }).into();
        Self { device: name.clone(), port, gid: gid.clone(), to, settings }
    }
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, severity: Severity, what: impl Into<String>, remedy: impl Into<String>) {
        self.0.push(Finding { severity, what: what.into(), remedy: remedy.into() });
    }

    fn node(&mut self, severity: Severity, user: &str, node: &Node, module: &str) {
        let path = node.path.display();
        match &node.mode {
            None => self.add(
                severity,
                format!("{user} needs {path}, which does not exist."),
                format!(
                    "Run `modprobe {module}`. Give a container the node with `--device /dev/infiniband`."
                ),
            ),
            Some(mode) => self.add(
                severity,
                format!("{user} needs {path}, which this user may not read and write (mode {mode})."),
                format!("Install rdma-core's udev rules, or run `chmod 666 {path}` as root."),
            ),
        }
    }

    fn machine(&mut self, survey: &Survey, if_unusable: Severity) {
        if let Some(fault) = &survey.libibverbs_fault {
            self.add(
                Severity::Error,
                format!("{fault}."),
                "Install libibverbs1 (Debian) or libibverbs (RHEL).",
            );
        }
        if survey.devices.is_empty() {
            return self.add(
                Severity::Error,
                "This machine has no RDMA device.",
                "With a RoCE card: load its driver, as with `modprobe mlx5_ib`, `mlx4_ib` or `hns_roce_hw_v2`.\n\
                 In a container: add `--device /dev/infiniband --network host`.\n\
                 Without a card: `ferroce run --emulate cx5 -- CMD` needs no root, and `ferroce doctor --emulate cx5` \
                 shows its device.\n\
                 Soft-RoCE works between machines: `rdma link add rxe0 type rxe netdev NETDEV`, as root.",
            );
        }
        for (driver, fault) in survey
            .drivers
            .iter()
            .filter(|it| !it.is_ferroce())
            .filter_map(|driver| Some((driver, driver.fault.as_ref()?)))
        {
            self.add(
                if if_unusable == Severity::Error { Severity::Warning } else { Severity::Note },
                format!("{} names a provider that does not load: {fault}.", driver.named_by.display()),
                "Install libibverbs and its providers from one release of rdma-core, or remove that file.",
            );
        }
        if let Some(bytes) = survey.locked_memory_bytes.filter(|_| !survey.may_lock_any_amount) {
            self.add(
                if bytes <= USELESS_LOCKED_MEMORY { Severity::Error } else { Severity::Warning },
                format!("A process may lock only {}, for its queues and registered memory together.", size(bytes)),
                "Raise it: `ulimit -l unlimited`, memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity for a \
                 service, or `docker run --ulimit memlock=-1`.",
            );
        }
        if !survey.rdma_cm.usable {
            self.node(Severity::Warning, "librdmacm", &survey.rdma_cm, "rdma_ucm");
        }
    }

    fn device(&mut self, device: &Device, if_unusable: Severity) {
        let (name, usual, ours) = (&device.name, &device.provider, &device.provider_under_ferroce_run);
        match &device.node {
            None => {
                self.add(if_unusable, format!("{name} has no verbs interface."), "Run `modprobe ib_uverbs`.")
            }
            Some(node) if !node.usable => self.node(if_unusable, name, node, "ib_uverbs"),
            _ if usual.name.is_none() => self.add(
                if ours.name.is_some() { Severity::Warning } else { if_unusable },
                format!("Programs cannot use {name}: {}.", usual.why),
                format!(
                    "Install its provider from libibverbs' own release (ibverbs-providers on Debian){}.",
                    if ours.is_ferroce() {
                        ", or start them with `ferroce run`, which does drive it"
                    } else {
                        ""
                    }
                ),
            ),
            _ if ours.name.is_none() => self.add(
                Severity::Warning,
                format!(
                    "Under `ferroce run`, programs cannot use {name}: {}.",
                    ours.why.trim_end_matches('.')
                ),
                "Start them without it, and please report this as a bug.",
            ),
            _ if ours.ferroce_stands_aside() => self.add(
                Severity::Warning,
                format!(
                    "Under `ferroce run`, {} serves {name}: {}.",
                    ours.name.as_deref().unwrap_or_default(),
                    ours.why
                ),
                "Programs work as they do without ferroce, but get neither its speed nor its explanations.",
            ),
            _ => {}
        }
        for port in &device.ports {
            self.port(&format!("{name} port {}", port.number), port, if_unusable);
        }
    }

    fn port(&mut self, name: &str, port: &Port, if_unusable: Severity) {
        let bond = port.netdevs.iter().find(|netdev| !netdev.slaves.is_empty());
        if !port.is_active() {
            let remedy = match &*port.link_layer {
                "Ethernet" => "Check its cable, and bring its interface up: `ip link set NETDEV up`.",
                _ => "Check its cable, and that a subnet manager such as opensm is running.",
            };
            return self.add(if_unusable, format!("{name} is {}.", port.state), remedy);
        }
        match (port.recommended(), bond) {
            (None, _) => self.add(
                if_unusable,
                format!("{name} has no usable GID."),
                "Give its interface an IP address and bring it up. In a container, that interface must be inside the \
                 container.",
            ),
            (Some(gid), Some(bond)) if is_link_local(gid.address) => self.add(
                Severity::Note,
                format!("{name} is in {}, and has none of its IP addresses now.", bond.name),
                "Only the active slave has them. Use that device, or let rdma_cm choose.",
            ),
            (Some(gid), _) if is_link_local(gid.address) && port.link_layer == "Ethernet" => self.add(
                Severity::Warning,
                format!("{name} has only link-local GIDs, which no router passes."),
                "Give its interface an IP address.",
            ),
            (Some(_), Some(bond)) => self.add(
                Severity::Note,
                format!("{name} is in {}, and a fail-over can move its GIDs to another index or device.", bond.name),
                "Look the index up at each start, or let rdma_cm choose.",
            ),
            (Some(gid), _) if gid.kind() == Some(GidKind::RoceV1) => self.add(
                Severity::Note,
                format!("{name} has only RoCE v1, which no router passes."),
                "Its peers must be on the same Ethernet segment, and use RoCE v1 too.",
            ),
            _ => {}
        }
    }
}

/// The GIDs that a program could use now.
fn candidates(survey: &Survey) -> impl DoubleEndedIterator<Item = (&Device, &Port, &Gid)> {
    let served =
        |device: &&Device| device.provider.name.is_some() || device.provider_under_ferroce_run.name.is_some();
    survey.devices.iter().filter(served).flat_map(|device| {
        let ports = device.ports.iter().filter(|port| port.is_active());
        ports.flat_map(move |port| {
            port.gids.iter().filter(|gid| gid.kind().is_some()).map(move |gid| (device, port, gid))
        })
    })
}

/// The GID for a peer, or what is wrong and its remedy.
fn towards(survey: &Survey, network: &Network, peer: &Peer) -> Result<Recommendation, (String, String)> {
    let to = peer.address;
    let pick = |suits: &dyn Fn(&Gid) -> bool| {
        let best = candidates(survey).rev().filter(|it| suits(it.2)).max_by_key(|it| it.2.rank());
        best.map(|best| Recommendation::new(best, Some(to)))
    };
    if is_link_local(to) {
        let suits =
            |gid: &Gid| is_link_local(gid.address) && (peer.scope.is_none() || gid.netdev == peer.scope);
        let mut links = candidates(survey).filter(|it| suits(it.2)).map(|it| &it.2.netdev);
        let first = links.next();
        let what = match pick(&suits) {
            Some(found) if links.all(|other| Some(other) == first) => return Ok(found),
            Some(_) => format!("{to} is link-local, and could be on any of several links."),
            None => format!("No active RDMA port on that link has a link-local GID to reach {to}."),
        };
        return Err((what, format!("Name the interface of an RDMA port, as in `--to {to}%NETDEV`.")));
    }
    let remedy = || {
        format!(
            "Use the peer's address on the RDMA network, or add a route through an RDMA port: see `ip route get {to}`."
        )
    };
    let source =
        network.source_for(to).map_err(|error| (format!("There is no route to {to}: {error}."), remedy()))?;
    pick(&|gid| gid.address == source).ok_or_else(|| {
        (format!("The route to {to} leaves from {source}, which is no GID of an active RoCE port."), remedy())
    })
}

pub fn judge(
    survey: &Survey,
    network: &Network,
    peer: Option<&Peer>,
) -> (Option<Recommendation>, Vec<Finding>) {
    // `max_by_key` keeps the last of equal GIDs, so reversing makes the first device win.
    let best = candidates(survey).rev().max_by_key(|it| it.2.rank());
    // An unusable port is an error only if no other port works.
    let (mut findings, if_unusable) =
        (Findings::default(), best.map_or(Severity::Error, |_| Severity::Warning));
    findings.machine(survey, if_unusable);
    survey.devices.iter().for_each(|device| findings.device(device, if_unusable));
    findings.0.extend(super::machine_provider::findings(survey));
    let recommended = match (best, peer) {
        (Some(_), Some(peer)) => towards(survey, network, peer)
            .map_err(|(what, remedy)| findings.add(Severity::Error, what, remedy))
            .ok(),
        _ => best.map(|best| Recommendation::new(best, None)),
    };
    findings.0.sort_by_key(|finding| finding.severity as u8);
    (recommended, findings.0)
}
