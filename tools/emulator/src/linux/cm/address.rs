//! Port numbers, and which listener gets a request.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use super::ConnectionManager;
use crate::fabric::State;
use crate::fabric::cm::{Id, RdmaCmState, SocketAddress, qp_type};
use crate::{Errno, Result, require};

/// Linux's default `ip_local_port_range`.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
impl State {
    /// Linux takes a loopback address as a wildcard, because no port can have one. Here a port can.
    pub(super) fn is_wildcard(&self, address: &SocketAddress) -> bool {
        address.ip().is_unspecified()
            || (address.ip().is_loopback() && self.network.owner(address.gid()).is_none())
    }

    /// Whether the id may bind the port of its source address, given the ids that hold that port now.
    fn check_port(&self, number: u32, id: &Id, reuse: bool) -> Result<()> {
        let port = id.source.port();
        if self.cm.holders[usize::from(port)] == 0 {
            return Ok(());
        }
        let holds_it =
            |other: &Id| other.holds_port && other.port_space == id.port_space && other.source.port() == port;
        for (_, other) in
            self.cm.ids.iter().filter(|&(other_number, other)| other_number != number && holds_it(other))
        {
            let apart = id.family_only && other.family_only && !id.source.same_family(&other.source);
            if !(apart || reuse && other.reuse_address) {
                require(
                    !self.is_wildcard(&id.source) && !self.is_wildcard(&other.source),
                    Errno::ADDRNOTAVAIL,
                )?;
                require(id.source.ip() != other.source.ip(), Errno::ADDRINUSE)?;
            }
        }
        Ok(())
    }

    /// The listener that a request gets to, on arriving at `device`. Without one, whether anything
    /// listens on that port of the device at all: the two cases are rejected for different reasons.
    pub(super) fn find_listener(&self, request: &Id, device: u8) -> Result<u32, bool> {
        let wanted = &request.destination;
        let listeners = self.cm.listeners.iter().map(|(_, &number)| (number, &self.cm.ids[number]));
        let on_port: Vec<_> = listeners
            .filter(|(_, id)| id.port_space == request.port_space && id.source.port() == wanted.port())
            .filter(|(_, id)| id.bound_port().is_none_or(|place| place.0 == device))
            .collect();
        let takes_it = |id: &Id| {
            let by_address = match self.is_wildcard(&id.source) {
                true => !id.family_only || id.source.same_family(wanted),
                false => id.source.ip() == wanted.ip(),
            };
            by_address
                && [qp_type::ANY, super::connection::peer_qp_type(request.qp_type)].contains(&id.qp_type)
        };
        on_port.iter().find(|(_, id)| takes_it(id)).map(|&(number, _)| number).ok_or(!on_port.is_empty())
    }
}

impl ConnectionManager<'_> {
    pub(super) fn bind(&mut self, number: u32, address: SocketAddress) -> Result<()> {
        let fabric = &mut *self.fabric;
        let mut id = fabric.cm.ids[number];
        require(id.state == RdmaCmState::Idle && address.scope() != Some(0), Errno::INVAL)?;
        (id.source, id.destination) = (address, address.wildcard());
        if !fabric.is_wildcard(&address) {
            let netdev = match address.scope() {
                Some(scope) => fabric.netdev_of_scope(scope, address.gid()).ok_or(Errno::NODEV)?,
                None => fabric.network.owner(address.gid()).ok_or(Errno::ADDRNOTAVAIL)?,
            };
            id.route = fabric.acquire_port(id.port_space, netdev, address.gid())?;
        }
        if !id.family_only_chosen {
            id.family_only = address.ip().is_ipv4() || fabric.network.bind_v6_only;
        }
        if address.port() == 0 {
            let next = fabric.cm.last_ephemeral_port.saturating_add(1).max(*EPHEMERAL_PORTS.start());
            let mut candidates = (next..=*EPHEMERAL_PORTS.end()).chain(EPHEMERAL_PORTS);
            let port = candidates
                .find(|&port| fabric.cm.holders[usize::from(port)] == 0)
                .ok_or(Errno::ADDRNOTAVAIL)?;
            (fabric.cm.last_ephemeral_port, id.source.port) = (port, port.into());
        } else {
            require(
                address.port() >= FIRST_UNPRIVILEGED_PORT || rustix::process::geteuid().is_root(),
                Errno::ACCESS,
            )?;
            fabric.check_port(number, &id, id.reuse_address)?;
        }
        fabric.cm.holders[usize::from(id.source.port())] += 1;
        fabric.cm.ids[number] = Id { state: RdmaCmState::AddrBound, holds_port: true, ..id };
        Ok(())
    }

    pub(super) fn listen(&mut self, number: u32, backlog: u32) -> Result<()> {
        /// Linux's default `net.rdma_ucm.max_backlog`.
        const MAX_BACKLOG: u32 = 1024;
        if self.fabric.cm.ids[number].state != RdmaCmState::AddrBound {
            self.bind(number, SocketAddress::new(Ipv4Addr::UNSPECIFIED.into(), 0, 0))?;
        }
        let id = self.fabric.cm.ids[number];
        if id.reuse_address {
            self.fabric.check_port(number, &id, false)?;
        }
        self.fabric.cm.listeners.insert(self.host.me, number)?;
        let backlog = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        self.fabric.cm.ids[number] = Id { state: RdmaCmState::Listen, reuse_address: false, backlog, ..id };
        Ok(())
    }

    pub(super) fn release_port(&mut self, number: u32) {
        let cm = &mut self.fabric.cm;
        if std::mem::take(&mut cm.ids[number].holds_port) {
            cm.holders[usize::from(cm.ids[number].source.port())] -= 1;
        }
        if cm.ids[number].state == RdmaCmState::Listen {
            for entry in cm.listeners.select(|&listener| listener == number) {
                cm.listeners.remove(entry);
            }
        }
    }
}
