//! What differs between NICs. A model is a folder with one NIC's doorbell, WQE and CQE codecs.

pub(crate) mod connectx;
pub(crate) mod cx3;
pub(crate) mod cx5;
pub(crate) mod hns;

use ferroce_kernel_abi::uverbs::ib_uverbs_ex_query_device_resp;

use super::{Completion, Cqe, DmaRead, Doorbells, Layout, Malformed, Receive, Wqe};
use crate::fabric::network::TopologyEditor;
use crate::fabric::{Cq, Device, Key, MAX_KEYS, ModelFacts, Name, Qp, Srq, Table};
use crate::{Errno, Result};

/// `max_mr` and `max_mw`: a fabric has room for this many regions and as many windows.
const MAX_KEYS_OF_A_KIND: u32 = Table::<Key, MAX_KEYS>::CAPACITY / 2;

/// Every model.
pub static MODELS: &[&dyn Model] = &[
    &cx5::ConnectX5, //
    &cx3::ConnectX3,
    &hns::HIP_08,
    &hns::HIP_09,
];

/// The model with this name, in any letter case.
pub fn find(name: &str) -> Option<&'static dyn Model> {
    MODELS.iter().copied().find(|model| model.identity().name.eq_ignore_ascii_case(name.trim()))
}

impl Device {
    /// What kind of NIC it is.
    #[inline]
    pub fn model(&self) -> &'static dyn Model {
        MODELS[usize::from(self.model.index)]
    }
}

impl TopologyEditor<'_> {
    /// Adds a device that has no port yet, and gives its index.
    pub fn add_bare_device(&mut self, model: &dyn Model) -> Result<u8> {
        let identity = model.identity();
        let index = MODELS.iter().position(|known| known.identity().name == identity.name);
        let facts = ModelFacts {
            index: index.ok_or(Errno::NODEV)? as u8,
            name: Name::new(identity.name)?,
            max_ports: model.most_ports(),
            roce_gids: identity.roce_gids,
            infiniband_gids: identity.infiniband_gids,
            xrc_target_mark: model.xrc_target_mark(),
        };
        let alike =
            self.devices().filter(|(_, other)| other.model().identity().prefix == identity.prefix).count();
        self.insert_device(facts, identity.prefix, alike)
    }

    /// Adds a device with one Ethernet port, which has loopback addresses, and gives its index.
    pub fn add_device(&mut self, model: &dyn Model) -> Result<u8> {
        let device = self.add_bare_device(model)?;
        let netdev = self.add_port(device, &Default::default()).map_err(|_| Errno::EXIST)?;
        self.add_loopback_addresses(netdev).map_err(|_| Errno::ADDRINUSE)?;
        self.update_gids();
        Ok(device)
    }
}

/// The speed of a port.
pub struct Rate {
    /// `enum ib_port_width`.
    pub width: u8,
    /// `enum ib_port_speed`.
    pub speed: u8,
    /// As sysfs shows it.
    pub text: &'static str,
}

/// The facts about a NIC that `ibv_query_device` does not give.
pub struct Identity {
    /// What `--emulate` calls it.
    pub name: &'static str,
    /// Linux names its devices `PREFIX_N`.
    pub prefix: &'static str,
    /// `RDMA_DRIVER_*`.
    pub driver_id: u32,
    /// The version of the driver's part of the commands.
    pub abi_version: u32,
    /// The PCI vendor and device.
    pub pci: (u16, u16),
    /// The `hca_type` file of sysfs.
    pub hca_type: &'static str,
    /// The length of an Ethernet port's GID table.
    pub roce_gids: usize,
    /// The length of an InfiniBand port's GID table, or 0 if the NIC has no such mode.
    pub infiniband_gids: usize,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The speed of its ports.
    pub rate: Rate,
    /// Its driver has `reg_user_mr_dmabuf`.
    pub has_dma_buffers: bool,
    /// The key that reads as zeros and discards writes.
    pub null_key: Option<u32>,
    /// It checks all of a receive's SGE against its region, and not only the part that the message fills.
    pub checks_whole_sges: bool,
    /// Busy with a send queue, it may find further WQEs by their record or owner bit before their doorbell comes.
    pub looks_past_doorbells: bool,
    /// After an error the NIC flushes a QP unasked. Otherwise only a command to enter the error state does.
    pub flushes_by_itself: bool,
}

/// Where a receive comes from.
#[derive(Clone, Copy)]
pub enum ReceiveQueue<'a> {
    /// The QP's own queue.
    Own(&'a Qp),
    /// An SRQ.
    Shared(&'a Srq),
}

/// A NIC's hardware: how it reads rings and doorbells, and what it writes back.
///
/// Any process of the fabric may run the methods that take a [`DmaRead`], which is then the queue's
/// owner's. The methods for doorbells run only in the owner, so they can use the `doorbell` addresses.
#[allow(unused_variables)]
pub trait Model: Sync {
    /// What it is.
    fn identity(&self) -> &'static Identity;

    /// Its capabilities. The core fills in GUIDs, the port count, and the 32-bit copy of the flags.
    fn attributes(&self) -> ib_uverbs_ex_query_device_resp;

    /// How many ports one of its devices can have.
    fn most_ports(&self) -> u8 {
        2
    }

    /// Bits that its driver adds to the number of an XRC receive QP, and that the NIC ignores.
    fn xrc_target_mark(&self) -> u32 {
        0
    }

    /// Looks for a QP's send doorbell, and if it was rung sets `qp.send.producer`.
    ///
    /// Where [`Doorbells::may_be_overwritten`] says so, another thread's doorbell may have overwritten it.
    fn send_doorbell(
        &self,
        qpn: u32,
        qp: &mut Qp,
        memory: &dyn DmaRead,
        doorbells: &dyn Doorbells,
    ) -> Result<(), Malformed>;

    /// Looks for a CQ's doorbell, and if it was rung calls [`Cq::arm`].
    fn cq_doorbell(
        &self,
        cqn: u32,
        cq: &mut Cq,
        memory: &dyn DmaRead,
        doorbells: &dyn Doorbells,
    ) -> Result<(), Malformed>;

    /// Whether an SRQ's receives can be announced by a doorbell, so that each post must be looked at.
    fn has_srq_doorbell(&self) -> bool {
        false
    }

    /// Looks for an SRQ's doorbell, if [`Self::has_srq_doorbell`].
    fn srq_doorbell(&self, number: u32, srq: &mut Srq, doorbells: &dyn Doorbells) -> Result<(), Malformed> {
        Ok(())
    }

    /// The WQE at `qp.send.cursor`, if the device may run it.
    fn next_send(&self, qpn: u32, qp: &Qp, memory: &dyn DmaRead) -> Option<Wqe>;

    /// The receive at the queue's cursor, if one is posted.
    fn next_receive(&self, queue: ReceiveQueue, memory: &dyn DmaRead) -> Result<Option<Receive>>;

    /// How many bytes of a message go into a CQE of `cq`, for the provider to copy out.
    fn room_in_cqe(&self, qp: &Qp, cq: &Cq, receiving: bool) -> usize {
        0
    }

    /// How long a message the NIC puts over the WQE of a QP's own receive, for the provider to copy out.
    fn room_in_receive(&self, qp: &Qp) -> usize {
        0
    }

    /// Whether the WQE of a RoCE v2 datagram has only the six bits of the DSCP as its traffic class.
    fn takes_dscp(&self) -> bool {
        false
    }

    /// The entry for `cq.produced`.
    fn encode(&self, cq: &Cq, qp: &Qp, srq: Option<&Srq>, completion: &Completion) -> Cqe;

    /// Adds what only the model knows of a QP's rings and registers.
    fn complete_layout(&self, qp: &Qp, srq: Option<&Srq>, layout: &mut Layout) {}

    /// How many entries of a CQ the program has not yet given back.
    fn unpolled(&self, cq: &Cq, memory: &dyn DmaRead) -> Result<u32>;
}
