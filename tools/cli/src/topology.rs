//! The shape of an emulated fabric, from flags or from a TOML file. See docs/fabric.md.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use ferroce_emulator::fabric::network::{Address, NetdevId, PortShape, Refusal, TopologyEditor};
use ferroce_emulator::fabric::{MAX_DEVICES, MAX_PORTS};
use ferroce_emulator::model::{self, MODELS, Model};
use ipnet::IpNet;
use macaddr::MacAddr6;
use serde::Deserialize;
use toml::Spanned;

const FLAGS: [&str; 8] =
    ["devices", "ports", "infiniband", "grh_required", "bond", "address", "mtu", "first_gid"];

#[derive(clap::Args, Clone, Default, PartialEq)]
#[group(id = "shape", requires = "emulate")]
pub struct Flags {
    /// Several devices. The fabric's Nth port has the address 127.0.0.N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_DEVICES as i64))]
    devices: Option<u8>,
    /// Ports on each device
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_PORTS as i64))]
    ports: Option<u8>,
    /// Ports in InfiniBand mode
    #[arg(long)]
    infiniband: bool,
    /// Ports in InfiniBand mode that require a GRH, as a virtual function's do
    #[arg(long)]
    grh_required: bool,
    /// All ports as slaves of an active-backup bond, bond0. Two devices unless given otherwise
    #[arg(long)]
    bond: bool,
    /// A further address for the first port or the bond; may be repeated
    #[arg(long, value_name = "ADDRESS[/PREFIX]")]
    address: Vec<String>,
    /// The netdevs' MTU, such as 1500; in InfiniBand mode the ports'
    #[arg(long, value_name = "BYTES")]
    mtu: Option<u32>,
    /// Leave the GID indexes below N empty, as in a container
    #[arg(long, value_name = "N")]
    first_gid: Option<u32>,
    /// Any other shape, from a TOML file
    #[arg(long, value_name = "FILE", conflicts_with_all = FLAGS)]
    topology: Option<PathBuf>,
}

#[derive(Deserialize, Default, Hash)]
#[serde(default, deny_unknown_fields)]
struct Description {
    bindv6only: bool,
    device: Vec<Spanned<Device>>,
    bond: Vec<Spanned<Bond>>,
}

#[derive(Deserialize, Default, Clone, Hash)]
#[serde(default, deny_unknown_fields)]
struct Device {
    model: Option<Spanned<String>>,
    name: Option<Spanned<String>>,
    port: Vec<Spanned<Port>>,
}

#[derive(Deserialize, Default, Clone, Hash)]
#[serde(default, deny_unknown_fields)]
struct Port {
    netdev: Option<Spanned<String>>,
    mac: Option<Spanned<String>>,
    link_layer: Option<Spanned<String>>,
    grh_required: bool,
    addresses: Option<Vec<Spanned<String>>>,
    mtu: Option<Spanned<Number>>,
    first_gid: Option<Spanned<Number>>,
    gid_holes: Vec<Spanned<Number>>,
}

#[derive(Deserialize, Hash)]
#[serde(deny_unknown_fields)]
struct Bond {
    name: Spanned<String>,
    slaves: Vec<Spanned<String>>,
    addresses: Option<Vec<Spanned<String>>>,
    mtu: Option<Spanned<Number>>,
    fail_over_mac: Option<Spanned<String>>,
}

/// A whole number. Templates often leave one in quotes.
#[derive(Deserialize, Clone, Copy, Hash)]
#[serde(try_from = "WrittenNumber")]
struct Number(u32);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number")]
enum WrittenNumber {
    Bare(u32),
    Quoted(String),
}

impl TryFrom<WrittenNumber> for Number {
    type Error = Refusal;

    fn try_from(written: WrittenNumber) -> Result<Self, Refusal> {
        match written {
            WrittenNumber::Bare(number) => Ok(Self(number)),
            WrittenNumber::Quoted(text) => {
                text.trim().parse().map(Self).map_err(|_| format!("{text:?} is not a whole number"))
            }
        }
    }
}

/// A refusal, and the bytes of the file that caused it.
type Located<T> = Result<T, (Range<usize>, Refusal)>;

/// Runs `action` on a value of the file. An error gets the value's position.
fn at<T, R>(value: &Spanned<T>, action: impl FnOnce(&T) -> Result<R, Refusal>) -> Located<R> {
    action(value.get_ref()).map_err(|refusal| (value.span(), refusal))
}

fn nowhere<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}

/// Parses a choice between two words: true for the second, false for the first or for none.
fn choice(word: &Option<Spanned<String>>, choices: [&str; 2]) -> Located<bool> {
    let Some(word) = word else { return Ok(false) };
    at(word, |word| {
        let position = choices.iter().position(|choice| choice.eq_ignore_ascii_case(word.trim()));
        position
            .map(|position| position == 1)
            .ok_or(format!("{word:?} is neither {:?} nor {:?}", choices[0], choices[1]))
    })
}

/// Reads `192.0.2.1/24`, or an address alone, which is then its own subnet.
pub fn parse_address(text: &str) -> Result<Address, Refusal> {
    let text = text.trim();
    let net = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let net =
        net.map_err(|_| format!("{text:?} is not an address such as 192.0.2.1/24 or 2001:db8::1/64"))?;
    Ok(Address::new(net.addr(), net.prefix_len()))
}

/// A fabric's shape, read but not yet built.
pub struct Topology {
    description: Description,
    further_addresses: Vec<String>,
    /// The file's name and text.
    source: Option<(PathBuf, String)>,
}

impl Flags {
    /// Whether the user asked for any shape at all.
    pub fn are_given(&self) -> bool {
        *self != Self::default()
    }

    pub fn read(&self) -> anyhow::Result<Topology> {
        let Some(path) = &self.topology else {
            return Ok(Topology {
                description: self.describe(),
                further_addresses: self.address.clone(),
                source: None,
            });
        };
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        Topology::parse(path.clone(), text)
    }

    fn describe(&self) -> Description {
        let ports = self.ports.unwrap_or(1);
        let devices = self.devices.unwrap_or(if self.bond && ports == 1 { 2 } else { 1 });
        let name = |device: u8, port: u8| nowhere(format!("eth{}", device * ports + port));
        let port = |device, port| Port {
            netdev: self.bond.then(|| name(device, port)),
            link_layer: (self.infiniband || self.grh_required).then(|| nowhere("infiniband".into())),
            grh_required: self.grh_required,
            mtu: self.mtu.map(Number).map(nowhere),
            first_gid: self.first_gid.map(Number).map(nowhere),
            ..Port::default()
        };
        let device = |device| Device {
            port: (0..ports).map(|number| nowhere(port(device, number))).collect(),
            ..Device::default()
        };
        let slaves = (0..devices).flat_map(|device| (0..ports).map(move |port| name(device, port))).collect();
        let bond =
            Bond { name: nowhere("bond0".into()), slaves, addresses: None, mtu: None, fail_over_mac: None };
        Description {
            bindv6only: false,
            device: (0..devices).map(device).map(nowhere).collect(),
            bond: self.bond.then(|| nowhere(bond)).into_iter().collect(),
        }
    }
}

impl Topology {
    /// Reads the text of the file at `path`.
    pub fn parse(path: PathBuf, text: String) -> anyhow::Result<Self> {
        let parsed = toml::from_str(&text);
        let mut topology = Self {
            description: Description::default(),
            further_addresses: Vec::new(),
            source: Some((path, text)),
        };
        topology.description =
            parsed.map_err(|error| topology.blame(error.span().unwrap_or(0..0), error.message()))?;
        // An empty file may be what a failed generator left, so it does not mean the default shape.
        if topology.description.device.is_empty() && !topology.description.bindv6only {
            return Err(topology.blame(0..0, "the file describes no device; start one with [[device]]"));
        }
        Ok(topology)
    }

    fn blame(&self, span: Range<usize>, cause: &str) -> anyhow::Error {
        let Some((path, text)) = &self.source else { return anyhow!("{cause}") };
        let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        // Escaped, so that a character that only looks like a space shows.
        let quoted =
            text.lines().nth(line - 1).unwrap_or_default().trim_matches([' ', '\t']).chars().take(100);
        let visible =
            |it: char| if it.is_ascii_graphic() { it.to_string() } else { it.escape_debug().to_string() };
        let quoted: String = quoted.map(visible).collect();
        let shown = if quoted.is_empty() { quoted } else { format!(" (the line is: {quoted})") };
        anyhow!("{}:{line}: {}{shown}", path.display(), cause.trim_end())
    }

    /// A hash of the shape, by which a command that joins a fabric can tell whether it asks for another.
    pub fn fingerprint(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((&self.description, &self.further_addresses))
    }

    /// Builds the shape in an empty fabric. A device that names no model gets the model `usual`.
    pub fn build(&self, fabric: &mut TopologyEditor, usual: &'static dyn Model) -> anyhow::Result<()> {
        self.build_located(fabric, usual).map_err(|(span, cause)| self.blame(span, &cause))?;
        fabric.set_bind_v6_only(self.description.bindv6only);
        fabric.set_fingerprint(self.fingerprint());
        fabric.update_gids();
        Ok(())
    }

    fn build_located(&self, fabric: &mut TopologyEditor, usual: &'static dyn Model) -> Located<()> {
        // Netdevs that were given no list of addresses.
        let mut unlisted = Vec::new();
        let only_device = [nowhere(Device::default())];
        let devices =
            if self.description.device.is_empty() { &only_device[..] } else { &self.description.device };
        for device in devices {
            let index = add_device(fabric, device, usual)?;
            let only_port = [Spanned::new(device.span(), Port::default())];
            let ports = &device.get_ref().port;
            for port in if ports.is_empty() { &only_port[..] } else { ports } {
                let netdev = add_port(fabric, index, port)?;
                unlisted.extend(port.get_ref().addresses.is_none().then_some(netdev));
            }
        }
        for bond in &self.description.bond {
            let Bond { name, slaves, addresses, mtu, fail_over_mac } = bond.get_ref();
            let slaves = slaves.iter().map(|slave| at(slave, |slave| fabric.netdev_named(slave.trim())));
            let (slaves, follows_mac) =
                (slaves.collect::<Located<Vec<_>>>()?, choice(fail_over_mac, ["none", "active"])?);
            let netdev = at(bond, |_| fabric.add_bond(name.get_ref().trim(), &slaves, follows_mac))?;
            configure(fabric, netdev, addresses, mtu)?;
            unlisted.retain(|port| !slaves.contains(port));
            unlisted.extend(addresses.is_none().then_some(netdev));
        }
        for &netdev in &unlisted {
            at(&nowhere(netdev), |&netdev| fabric.add_loopback_addresses(netdev))?;
        }
        let further = self.further_addresses.iter().cloned().map(nowhere).collect();
        unlisted.first().map_or(Ok(()), |&first| configure(fabric, first, &Some(further), &None))
    }
}

fn add_device(
    fabric: &mut TopologyEditor,
    device: &Spanned<Device>,
    usual: &'static dyn Model,
) -> Located<u8> {
    let Device { model, name, .. } = device.get_ref();
    let known = |name: &String| {
        let names: Vec<_> = MODELS.iter().map(|model| model.identity().name).collect();
        model::find(name).ok_or(format!("there is no model {name:?}; choose from {}", names.join(", ")))
    };
    let model = model.as_ref().map_or(Ok(usual), |model| at(model, known))?;
    let index = at(device, |_| {
        fabric.add_bare_device(model).map_err(|_| format!("a fabric has at most {MAX_DEVICES} devices"))
    })?;
    name.as_ref().map_or(Ok(()), |name| at(name, |name| fabric.rename_device(index, name.trim())))?;
    Ok(index)
}

fn add_port(fabric: &mut TopologyEditor, device: u8, port: &Spanned<Port>) -> Located<NetdevId> {
    let Port { netdev, mac, link_layer, grh_required, addresses, mtu, first_gid, gid_holes } = port.get_ref();
    let parse_mac = |text: &String| {
        let mac = text.trim().parse::<MacAddr6>();
        mac.map(MacAddr6::into_array).map_err(|_| format!("{text:?} is not a MAC such as 02:00:00:00:00:01"))
    };
    let shape = PortShape {
        netdev: netdev.as_ref().map(|name| name.get_ref().trim().into()),
        mac: mac.as_ref().map(|mac| at(mac, parse_mac)).transpose()?,
        infiniband: choice(link_layer, ["ethernet", "infiniband"])?,
        grh_required: *grh_required,
    };
    let id = at(port, |_| fabric.add_port(device, &shape))?;
    if let Some(first) = first_gid {
        at(first, |first| fabric.add_gid_holes(id, 0..first.0 as usize))?;
    }
    for hole in gid_holes {
        at(hole, |hole| fabric.add_gid_holes(id, [hole.0 as usize]))?;
    }
    configure(fabric, id, addresses, mtu).map(|()| id)
}

fn configure(
    fabric: &mut TopologyEditor,
    netdev: NetdevId,
    addresses: &Option<Vec<Spanned<String>>>,
    mtu: &Option<Spanned<Number>>,
) -> Located<()> {
    for address in addresses.iter().flatten() {
        at(address, |address| fabric.add_address(netdev, parse_address(address)?))?;
    }
    mtu.as_ref().map_or(Ok(()), |mtu| at(mtu, |mtu| fabric.set_mtu(netdev, mtu.0)))
}
