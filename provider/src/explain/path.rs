//! Why an address was refused, or does not reach its peer.

use std::fmt::{self, Display, Formatter};
use std::hash::{Hash, Hasher};
use std::net::Ipv6Addr;

use ferroce_verbs_abi::*;

use super::names::STATES;
use crate::device::{Device, Gid, GidKind, GidTable, Link};
use crate::ffi::dgid;
use crate::report::{Level, QpChange, Text, count, list, report};
use crate::{Error, refuse};

/// An address, beside the present state of its port.
pub(super) struct Route<'a> {
    device: &'a Device,
    address: &'a ibv_ah_attr,
    pub port: ibv_port_attr,
    table: GidTable,
    source: Option<Gid>,
    to: Ipv6Addr,
}

impl<'a> Route<'a> {
    #[inline(never)]
    pub fn of(device: &'a Device, address: &'a ibv_ah_attr) -> Option<Self> {
        let port = device.kernel.query_port(address.port_num).ok()?;
        let table = GidTable::read(&device.kernel).ok()?;
        let source = table.get(address.port_num, address.grh.sgid_index.into());
        Some(Self { device, address, port, table, source, to: dgid(&address.grh).into() })
    }

    fn entries(&self) -> impl Iterator<Item = Gid> + Clone {
        self.table.of_port(self.address.port_num)
    }

    fn is_roce(&self) -> bool {
        u32::from(self.port.link_layer) == IBV_LINK_LAYER_ETHERNET
    }

    /// Whether the destination is this very port.
    pub fn is_loopback(&self) -> bool {
        match self.is_roce() {
            true => self.entries().any(|gid| gid.address == self.to),
            false => self.address.dlid == self.port.lid,
        }
    }

    /// The source entry, with its netdev.
    fn source(&self) -> impl Display {
        fmt::from_fn(|out| {
            let (name, port, index) = (&self.device.name, self.address.port_num, self.address.grh.sgid_index);
            let Some(gid) = self.source else { return write!(out, "GID index {index} (now empty)") };
            write!(out, "GID index {index} ({}, {}", gid.address.to_canonical(), gid.kind)?;
            let path = format_args!("/sys/class/infiniband/{name}/ports/{port}/gid_attrs/ndevs/{index}");
            match Text::<32>::read(path).as_str() {
                "" => write!(out, ")"),
                netdev => write!(out, ", {netdev})"),
            }
        })
    }

    /// The entries to choose from: those that suit the destination, or failing that all of the best kind.
    fn usable(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Some(kind) = self.entries().map(|gid| gid.kind).max() else {
            return write!(
                out,
                "The port has no GID at all: give its network interface an IP address and bring it up. \
                 In a container, that interface must be inside the container."
            );
        };
        let best = self.entries().filter(|gid| gid.kind == kind);
        let suitable = best.clone().filter(|gid| gid.suits(self.to));
        if suitable.clone().next().is_some() {
            write!(out, "Usable towards {}: ", self.to.to_canonical())?;
            list(out, &mut { suitable })?;
        } else {
            if !self.to.is_unspecified() {
                write!(out, "No GID of this port is {}, as {} is. ", scope(self.to), self.to.to_canonical())?;
            }
            write!(out, "The port has: ")?;
            list(out, &mut { best })?;
        }
        write!(out, ".")
    }

    /// What the source index held when the program started to use the device, if that has changed, and where it is now.
    fn moved(&self, separator: &str, out: &mut Formatter<'_>) -> fmt::Result {
        let former = self.device.first_gids().get(self.address.port_num, self.address.grh.sgid_index.into());
        let Some(former) = former.filter(|former| !self.source.is_some_and(|now| now.is_same(former))) else {
            return Ok(());
        };
        let Gid { index, address, kind, .. } = former;
        write!(
            out,
            "{separator}Index {index} held {} ({kind}) when the program started to use the device. ",
            address.to_canonical()
        )?;
        match self.entries().find(|gid| gid.is_same(&former)) {
            Some(gid) => write!(out, "That address is now at index {}.", gid.index)?,
            None => write!(out, "That address has left this port, as when a bond fails over to another.")?,
        }
        write!(out, " Look the index up again after IBV_EVENT_GID_CHANGE.")
    }

    /// What is odd about the source entry for this destination, as a sentence.
    fn doubt(&self) -> Option<&'static str> {
        let source = self.source?;
        if source.address.is_unicast_link_local() && !self.to.is_unicast_link_local() {
            Some("The source is link-local, which no router passes, and the destination is not.")
        } else if source.kind == GidKind::RoceV1 {
            Some("The source is RoCE v1, which no router passes and a RoCE v2 peer does not accept.")
        } else {
            None
        }
    }

    /// Why the kernel gave `error` for this address, if the address is at fault.
    fn fault(&self, error: Error, out: &mut Formatter<'_>) -> fmt::Result {
        let (index, source, to) = (self.address.grh.sgid_index, self.source(), self.to.to_canonical());
        let length = self.port.gid_tbl_len;
        match (self.source, error.0) {
            _ if i32::from(index) >= length => {
                write!(
                    out,
                    "source GID index {index} is past the end of the table, which has {length} entries."
                )
            }
            (None, _) => {
                write!(out, "source GID index {index} is empty, or belongs to another network namespace.")
            }
            _ if self.to.is_unspecified() => write!(
                out,
                "the destination GID is all zeros. The peer may have read an empty GID index, or sent no GID. \
                 The source is {source}."
            ),
            (Some(gid), libc::EINVAL) => write!(
                out,
                "source {source} is {}, but the destination {to} is {}. Both ends need GIDs of one family.",
                scope(gid.address),
                scope(self.to)
            ),
            (_, libc::ETIMEDOUT) => write!(
                out,
                "nobody answered the neighbour look-up (ARP or ND) for {to}, from {source}. \
                 The peer may be down, or on a network that this interface does not reach: try ping."
            ),
            _ => write!(out, "there is no route to {to} from {source}: see `ip route get {to}`."),
        }
    }

    fn is_at_fault(&self, error: Error) -> bool {
        let is_ipv4 = |address: Ipv6Addr| address.to_ipv4_mapped().is_some();
        match (self.source, error.0) {
            (None, errno) => matches!(errno, libc::ENODATA | libc::EINVAL),
            (_, libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH) => self.is_roce(),
            (Some(gid), libc::EINVAL) => {
                // Linux asks the IP stack for neither of these.
                let direct =
                    is_multicast(self.to) || gid.kind == GidKind::RoceV1 && self.to.is_unicast_link_local();
                self.is_roce() && !direct && is_ipv4(gid.address) != is_ipv4(self.to)
            }
            _ => false,
        }
    }

    /// Both ends, for a message about a request.
    pub fn ends(&self) -> impl Display {
        fmt::from_fn(|out| match self.address.is_global {
            0 => write!(out, "from LID {:#x} to LID {:#x}", self.port.lid, self.address.dlid),
            _ => write!(out, "from {} to {}", self.source(), self.to.to_canonical()),
        })
    }

    /// The peer's address alone.
    pub fn peer(&self) -> impl Display {
        fmt::from_fn(|out| match self.address.is_global {
            0 => write!(out, "LID {:#x}", self.address.dlid),
            _ => self.to.to_canonical().fmt(out),
        })
    }

    /// Sentences, each behind a space, on whatever at this end may keep packets from arriving.
    pub fn obstacles(&self, out: &mut Formatter<'_>) -> fmt::Result {
        if self.port.state != IBV_PORT_ACTIVE {
            write!(out, " Port {} is not active.", self.address.port_num)?;
        }
        if self.address.is_global == 0 || !self.is_roce() {
            return Ok(());
        }
        if let Some(doubt) = self.doubt() {
            write!(out, " {doubt} ")?;
            self.usable(out)?;
        }
        self.moved(" ", out)
    }
}

fn is_multicast(address: Ipv6Addr) -> bool {
    address.to_canonical().is_multicast()
}

fn scope(address: Ipv6Addr) -> &'static str {
    match address.to_ipv4_mapped() {
        Some(_) => "IPv4",
        None if address.is_unicast_link_local() => "link-local IPv6",
        None => "IPv6",
    }
}

impl Display for QpChange {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self.new_state {
            Some(state) => write!(out, "QP {:#x} cannot go to {}", self.qpn, STATES.of(state)),
            None => write!(out, "QP {:#x} cannot be modified", self.qpn),
        }
    }
}

/// How the message about an address starts. It is for an address handle, unless there is a `change` of a QP.
fn subject(change: Option<QpChange>) -> impl Display {
    fmt::from_fn(move |out| match change {
        Some(change) => change.fmt(out),
        None => out.write_str("cannot create an address handle"),
    })
}

/// Peers of one family and scope count as one cause.
pub fn hash_cause(address: &ibv_ah_attr, key: &mut impl Hasher) {
    let to = Ipv6Addr::from(dgid(&address.grh));
    (address.port_num, address.is_global, address.grh.sgid_index, scope(to), to.is_unspecified()).hash(key);
}

/// Explains that a device has no such port.
pub fn no_port(device: &Device, change: Option<QpChange>, port: u8) {
    let subject = subject(change);
    let ports = device.kernel.query_device(Default::default()).map_or(1, |answer| answer.base.phys_port_cnt);
    let ports = count(ports, "port");
    refuse!(
        device,
        libc::EINVAL,
        "{subject}: there is no port {port}. The device has {ports}, counted from 1."
    );
}

/// Explains an address that lacks the GRH that its port needs. `field` is its name in the call.
pub fn no_grh(device: &Device, change: Option<QpChange>, field: &str, port: u8, link: Link) {
    let subject = subject(change);
    let needs = match link {
        Link::Roce => "every address on RoCE needs one",
        _ => "this port requires one (IBV_QPF_GRH_REQUIRED)",
    };
    let advice = fmt::from_fn(|out| {
        match Gid::best(GidTable::read(&device.kernel).unwrap_or_default().of_port(port)) {
            Some(gid @ Gid { index, .. }) => write!(
                out,
                "GID index {gid} is the one to try: -g {index} for the rdma-core examples, -x {index} for perftest. \
             Both ends need one, as the examples leave the GRH out when the peer's GID is empty."
            ),
            None => write!(out, "The port has no GID yet: give its network interface an IP address."),
        }
    });
    report(
        Level::Warn,
        format_args!(
            "{} port {port}: {subject}: the address has no GRH, and {needs}. Set {field}.is_global = 1, with \
             grh.dgid and grh.sgid_index.\n{advice}",
            device.name
        ),
    );
}

/// Explains the kernel's refusal, if `address` is the cause.
pub fn explain(device: &Device, change: Option<QpChange>, address: &ibv_ah_attr, error: Error) {
    let (port, subject) = (address.port_num, subject(change));
    if device.kernel.query_port(port).is_err_and(|error| error.0 == libc::EINVAL) {
        no_port(device, change, port);
    } else if address.is_global != 0
        && let Some(route) = Route::of(device, address).filter(|route| route.is_at_fault(error))
    {
        let why = fmt::from_fn(|out| {
            route.fault(error, out)?;
            route.moved("\n", out)?;
            let doubt = route.doubt().filter(|_| error.0 != libc::EINVAL && !route.to.is_unspecified());
            match doubt {
                Some(doubt) => write!(out, "\n{doubt} ")?,
                None if route.source.is_some_and(|gid| route.to.is_unspecified() || gid.suits(route.to)) => {
                    return Ok(());
                }
                None => writeln!(out)?,
            }
            route.usable(out)
        });
        report(Level::Warn, format_args!("{} port {port}: {subject}: {why}", device.name));
    }
}
