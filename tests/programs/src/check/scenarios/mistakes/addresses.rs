//! GRHs and GIDs.

use std::io;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::{Nic, User, status};
use crate::scenarios::network::*;
use crate::scenarios::words::verdict;

impl User {
    /// The address is refused for a QP and, where the NIC has them, for a handle.
    fn is_refused(&self, address: ibv_ah_attr, errno: &str, facts: &[String]) -> io::Result<()> {
        let ((qp, _), name) = (self.qp()?, self.context.name());
        let path = Path { address, ..self.context.path_by_gid(1, 0)? };
        let [init, rtr, _] = path.transitions(IBV_QPT_RC, qp.number());
        qp.modify(&init.0, init.1)?;
        let subject = format!("{name} port 1: QP {:#x} cannot go to RTR: ", qp.number());
        self.expect_printed(verdict(qp.modify(&rtr.0, rtr.1)), errno, &[facts, &[subject]].concat());
        // These two drivers look the peer up themselves, and have errno values of their own for that.
        if !matches!(self.nic, Nic::Hns | Nic::Mlx4) {
            let subject = format!("{name} port 1: cannot create an address handle: ");
            self.expect_printed(verdict(self.pd.create_ah(&address)), errno, &[facts, &[subject]].concat());
        }
        Ok(())
    }

    fn edit_address(&self, address: &str, is_added: bool) -> io::Result<()> {
        let (on_linux, on_fabric) = if is_added { ("add", "add") } else { ("del", "remove") };
        change(
            &format!("ip address {on_linux} {address}/24 dev veth0"),
            &format!("address {on_fabric} veth0 {address}/24"),
        )?;
        settle(|| Ok(find_gid(&self.context, address)?.is_some() == is_added))
    }
}

/// Each address that Linux refuses.
pub fn refused(user: &User) -> io::Result<()> {
    let (four, six) = (gid_index(&user.context, IPV4)?, gid_index(&user.context, IPV6)?);
    let (from_four, from_six) = (
        format!("GID index {four} ({IPV4}, RoCE v2, veth0)"),
        format!("GID index {six} ({IPV6}, RoCE v2, veth0)"),
    );
    let usable = format!("Usable towards {IPV4}: {four} ({IPV4}, RoCE v2).");
    user.is_refused(
        ibv_ah_attr { is_global: 0, ..vector(four, IPV4) },
        "EINVAL",
        facts!["no GRH", "ah_attr.is_global = 1", "-g {four} ", "-x {four} "],
    )?;
    user.is_refused(vector(six, IPV4), "EINVAL", facts!["{from_six} is IPv6", "{IPV4} is IPv4", "{usable}"])?;
    user.is_refused(vector(four, "::"), "EINVAL", facts!["destination GID is all zeros", "{from_four}"])?;
    user.is_refused(vector(13, IPV4), "ENODATA", facts!["source GID index 13 is empty", "{usable}"])?;
    user.is_refused(vector(four, SILENT), "ETIMEDOUT", facts!["nobody answered", "{SILENT}", "{from_four}"])?;
    user.is_refused(
        vector(six, "2001:db8:1::1"),
        "ENETUNREACH",
        facts!["no route to 2001:db8:1::1", "{from_six}"],
    )?;

    let (qp, _) = user.qp()?;
    let [init, (rtr, mask), _] = user.path()?.transitions(IBV_QPT_RC, qp.number());
    qp.modify(&init.0, init.1)?;
    // This repeats a printed cause with other numbers, so it is not printed.
    let to_zero = qp.modify(&ibv_qp_attr { ah_attr: vector(six, "::"), ..rtr }, mask);
    user.expect_held_back(
        verdict(to_zero),
        "ENETUNREACH",
        facts!["destination GID is all zeros", "{from_six}"],
    );
    let alternate = ibv_qp_attr { alt_ah_attr: rtr.ah_attr, alt_port_num: 1, ..rtr };
    let outcome = verdict(qp.modify(&alternate, mask | IBV_QP_ALT_PATH));
    user.expect_printed(outcome, "EINVAL", facts!["RoCE has no alternate paths", "IBV_QP_ALT_PATH"]);
    Ok(())
}

/// On an InfiniBand port with `IBV_QPF_GRH_REQUIRED`.
pub fn required_grh(user: &User) -> io::Result<()> {
    let address = ibv_ah_attr { is_global: 0, ..user.context.path_by_gid(1, 0)?.address };
    user.is_refused(address, "EINVAL", facts!["no GRH", "IBV_QPF_GRH_REQUIRED", "-g 0 "])
}

pub fn wrong_gid(user: &User) -> io::Result<()> {
    const ROUTED: &str = "2001:db8:1::1";
    let context = &user.context;
    let (local, four, six) =
        (gid_index(context, LINK_LOCAL)?, gid_index(context, IPV4)?, gid_index(context, IPV6)?);
    let source = format!("GID index {local} ({LINK_LOCAL}, RoCE v2, veth0)");
    user.is_refused(
        vector(local, IPV4),
        "EINVAL",
        facts!["{source} is link-local IPv6", "{IPV4} is IPv4", "Usable towards {IPV4}: {four} ("],
    )?;
    user.is_refused(
        vector(local, ROUTED),
        "ENETUNREACH",
        facts![
            "{source}",
            "link-local, which no router passes",
            "Usable towards {ROUTED}: {six} ({IPV6}, RoCE v2)"
        ],
    )?;
    user.is_refused(
        vector(four, IPV6),
        "EINVAL",
        facts!["{IPV6} is IPv6", "Usable towards {IPV6}: {six} ("],
    )?;
    if user.nic == Nic::Rxe {
        return Ok(());
    }

    // Linux accepts the RoCE v1 twin of an address. The first request finds the mistake.
    let (path, twin) = (user.path()?, four - 1);
    let [(qp, cq), _peer] = user.pair([Path { address: vector(twin, IPV4), ..path }, path])?;
    user.expect_silence("a RoCE v1 source");
    qp.post_send(&mut SendWr::new(1, Op::Write(user.memory.remote(64)), &[user.memory.sge(0, 8)]))?;
    user.expect_printed(
        status(&cq)?,
        "transport retry counter exceeded",
        facts![
            "from GID index {twin} ({IPV4}, RoCE v1, veth0) to {IPV4}",
            "a RoCE v2 peer does not accept",
            "Usable towards {IPV4}: {four} ({IPV4}, RoCE v2)."
        ],
    );
    Ok(())
}

/// The table starts with holes.
pub fn container_gids(user: &User) -> io::Result<()> {
    let facts = facts!["index 3 is empty, or belongs to another network namespace", "9 ({IPV4}, RoCE v2)."];
    user.is_refused(vector(3, IPV4), "ENODATA", facts)
}

/// The table is all empty.
pub fn no_gids(user: &User) -> io::Result<()> {
    user.is_refused(
        vector(3, IPV4),
        "ENODATA",
        facts!["index 3 is empty", "no GID at all", "inside the container"],
    )?;
    user.is_refused(ibv_ah_attr { is_global: 0, ..vector(0, IPV4) }, "EINVAL", facts!["no GRH", "no GID"])
}

/// An address goes, and comes back at another index.
pub fn moved_gid(user: &User) -> io::Result<()> {
    const OTHER: &str = "203.0.113.1";
    let old = gid_index(&user.context, IPV4)?;
    for (address, is_added) in [(IPV4, false), (OTHER, true), (IPV4, true), (OTHER, false)] {
        user.edit_address(address, is_added)?;
    }
    let new = gid_index(&user.context, IPV4)?;
    user.is_refused(
        vector(old, IPV4),
        "ENODATA",
        facts!["Index {old} held {IPV4} (RoCE v2)", "now at index {new}.", "IBV_EVENT_GID_CHANGE"],
    )
}

/// A bond takes its addresses to another device.
pub fn failed_over_gid(user: &User) -> io::Result<()> {
    let old = gid_index(&user.context, IPV4)?;
    change("ip link set bond0 type bond active_slave veth2", "failover bond0 veth2")?;
    settle(|| Ok(gids(&user.context)?.len() == 1))?;
    user.is_refused(
        vector(old, IPV4),
        "ENODATA",
        facts!["Index {old} held {IPV4} (RoCE v2)", "has left this port", "bond"],
    )
}
