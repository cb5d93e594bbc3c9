//! The network that `tests/networks` describes, and the same changes to it on Linux and on the emulator.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use ferroce_verbs::abi::*;
use ferroce_verbs::{Context, PATIENCE, check, library};

pub const IPV4: &str = "192.0.2.1";
pub const IPV6: &str = "2001:db8::1";
pub const LINK_LOCAL: &str = "fe80::ff:fe00:1";
/// On the port's subnet, where nobody answers.
pub const SILENT: &str = "192.0.2.99";
/// On no subnet of the port, and there is no router.
pub const UNROUTED: &str = "198.51.100.1";

fn is_linux() -> bool {
    env::var_os("IN_VM").is_some()
}

/// A socket address. A link-local one gets the scope of the first port.
pub fn at(address: &str, port: u16) -> SocketAddr {
    let mut address = SocketAddr::new(address.parse().expect("an IP address"), port);
    if let SocketAddr::V6(address) = &mut address
        && address.ip().is_unicast_link_local()
    {
        // SAFETY: the name is a C string.
        address.set_scope_id(unsafe {
            libc::if_nametoindex(if is_linux() { c"veth0" } else { c"lo" }.as_ptr())
        });
    }
    address
}

pub fn as_gid(address: &str) -> Ipv6Addr {
    match at(address, 0).ip() {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// Starts a change: by the first command in the virtual machine, or else by `ferroce fabric`.
pub fn start_change(on_linux: &str, on_fabric: &str) -> io::Result<Child> {
    let mut command;
    if is_linux() {
        command = Command::new("sh");
        command.args(["-ec", on_linux]);
    } else {
        command = Command::new(env::current_exe()?.with_file_name("ferroce"));
        command.arg("fabric").args(on_fabric.split(' '));
    }
    command.stdout(Stdio::null()).spawn()
}

pub fn change(on_linux: &str, on_fabric: &str) -> io::Result<()> {
    let status = start_change(on_linux, on_fabric)?.wait()?;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("{on_fabric}: {status}"))) }
}

/// Linux updates GID tables from a work queue, some time after the command that caused it.
pub fn settle(mut done: impl FnMut() -> io::Result<bool>) -> io::Result<()> {
    let start = Instant::now();
    while !done()? {
        if start.elapsed() > PATIENCE {
            return Err(io::Error::other("the change never took effect"));
        }
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// The RoCE v2 entries of port 1, which are all that Soft-RoCE has.
pub fn gids(context: &Context) -> io::Result<Vec<(u8, Ipv6Addr)>> {
    let query = library()?._ibv_query_gid_ex.ok_or(io::Error::other("rdma-core is too old"))?;
    let mut entries = Vec::new();
    for index in 0..16 {
        let mut entry = ibv_gid_entry::default();
        // SAFETY: a live context, and a writable entry of the stated size.
        let found = check(unsafe { query(context.raw(), 1, index, &mut entry, 0, size_of_val(&entry)) });
        if found.is_ok() && entry.gid_type == IBV_GID_TYPE_ROCE_V2 {
            entries.push((index as u8, crate::scenarios::words::gid(entry.gid)));
        }
    }
    Ok(entries)
}

pub fn find_gid(context: &Context, address: &str) -> io::Result<Option<u8>> {
    Ok(gids(context)?.into_iter().find(|entry| entry.1 == as_gid(address)).map(|entry| entry.0))
}

pub fn gid_index(context: &Context, address: &str) -> io::Result<u8> {
    find_gid(context, address)?.ok_or_else(|| io::Error::other(format!("no GID for {address}")))
}

/// An address vector from the GID at `sgid_index`.
pub fn vector(sgid_index: u8, to: &str) -> ibv_ah_attr {
    let dgid = ibv_gid { raw: as_gid(to).octets() };
    let grh = ibv_global_route { dgid, sgid_index, hop_limit: 64, ..Default::default() };
    ibv_ah_attr { grh, is_global: 1, port_num: 1, ..Default::default() }
}
