//! Regions of any kind, whose addresses need not be the CPU's.

use std::io;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

/// The start of a region, as requests name it.
#[derive(Clone, Copy)]
pub struct Place {
    pub address: u64,
    pub lkey: u32,
    pub rkey: u32,
}

impl Place {
    pub fn new(region: &Handle<ibv_mr>, address: u64) -> Self {
        // SAFETY: a live region.
        let ibv_mr { lkey, rkey, .. } = unsafe { *region.raw() };
        Self { address, lkey, rkey }
    }

    pub fn raw_sge(self, length: usize) -> ibv_sge {
        ibv_sge { addr: self.address, length: length as u32, lkey: self.lkey }
    }

    /// Uses both keys in both directions. `contents` gives the region's first bytes.
    #[track_caller]
    pub fn reach(self, connection: &Connection, contents: &dyn Fn(usize) -> Vec<u8>) -> io::Result<()> {
        connection.write_and_read(Remote { address: self.address, rkey: self.rkey }, contents)?;
        // A stock provider copies data from a CQE to the SGE's address, as if that were the CPU's.
        for length in [LONG].into_iter().chain(connection.context.is_ferroce().then_some(SHORT)) {
            // SAFETY: no request here is inline, and only ferroce, which translates the address, gets data in a CQE.
            let place = [unsafe { Sge::from_raw(self.raw_sge(length)) }];
            let (bytes, source) = connection.load(length);
            connection.send(Op::Send, &source, &place)?;
            assert!(contents(length) == bytes, "a receive of {length} bytes");
            connection.send(Op::Send, &place, &[connection.target.sge(0, length)])?;
            assert!(connection.target.read(0, length) == bytes, "a send of {length} bytes");
        }
        Ok(())
    }
}

/// [`Place::reach`] for a region that names `buffer` by `address`.
#[track_caller]
pub fn reach_buffer(
    connection: &Connection,
    region: &Handle<ibv_mr>,
    address: u64,
    buffer: &Buffer,
) -> io::Result<()> {
    Place::new(region, address).reach(connection, &|length| buffer.read(0, length))
}
