//! A message that arrives inside a CQE goes where the NIC would have put it, whatever the region's addresses are.

use std::fs::File;
use std::io::Result;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::unknown;
use crate::features::memory::{DeviceMemory, memory_file};

const REGION_BYTES: usize = 4096;
/// Where a region starts in its device memory or its file.
const REGION_OFFSET: u64 = 4096;
/// On both sides of what a CQE of each size holds.
const LENGTHS: [usize; 7] = [1, 8, 16, 32, 33, 64, 65];

/// What brings bytes to a local buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Transfer {
    Receive,
    SharedReceive,
    Read,
    Atomic,
}

const TRANSFERS: [Transfer; 4] =
    [Transfer::Receive, Transfer::SharedReceive, Transfer::Read, Transfer::Atomic];

/// What lies behind a region.
enum Backing {
    Pages(Buffer),
    Device(DeviceMemory),
    File(File),
    Nothing,
}

/// A region whose addresses are not those of its bytes.
struct Region {
    handle: Handle<ibv_mr>,
    iova: u64,
    backing: Backing,
}

impl Region {
    /// All kinds but the zero-based ones have the addresses of `bystander`, which must not change.
    fn new(fixture: &Fixture, kind: &str, bystander: &Buffer) -> Result<Self> {
        let (verbs, operations, pd) = (library()?, fixture.context.extended(), fixture.pd.raw());
        let iova = if matches!(kind, "zero-based" | "device-memory") { 0 } else { bystander.at(0, 0) as u64 };
        // SAFETY: constructors and their destructor. The region is dropped before what lies behind it.
        unsafe {
            let (raw, backing) = match kind {
                "iova" | "zero-based" => {
                    let pages = Buffer::new(REGION_BYTES)?;
                    let start = pages.at(0, 0).cast();
                    (
                        (verbs.ibv_reg_mr_iova)(pd, start, REGION_BYTES, iova, ALL_ACCESS),
                        Backing::Pages(pages),
                    )
                }
                "device-memory" => {
                    let memory = DeviceMemory::alloc(&fixture.context, 2 * REGION_BYTES)?;
                    memory.write(REGION_OFFSET, &[0; REGION_BYTES]);
                    let (register, access) =
                        (operations.reg_dm_mr.expect("the verb"), ALL_ACCESS | IBV_ACCESS_ZERO_BASED);
                    (
                        register(pd, memory.0.raw(), REGION_OFFSET, REGION_BYTES, access),
                        Backing::Device(memory),
                    )
                }
                "dma-buf" => {
                    let (file, register) =
                        (memory_file(2 * REGION_OFFSET)?, verbs.ibv_reg_dmabuf_mr.expect("the verb"));
                    (
                        register(pd, REGION_OFFSET, REGION_BYTES, iova, file.as_raw_fd(), ALL_ACCESS),
                        Backing::File(file),
                    )
                }
                "null" => (operations.alloc_null_mr.expect("the verb")(pd), Backing::Nothing),
                _ => return Err(unknown(kind)),
            };
            Ok(Self {
                handle: Handle::adopt(raw, verbs.ibv_dereg_mr, || vec![fixture.pd.keep()])?,
                iova,
                backing,
            })
        }
    }

    fn sge(&self, offset: usize, length: usize) -> Sge<'_> {
        // SAFETY: a live region. A provider that takes its addresses for the CPU's writes to a bystander or to page 0,
        // and these checks exist to find that.
        unsafe {
            let lkey = (*self.handle.raw()).lkey;
            Sge::from_raw(ibv_sge { addr: self.iova + offset as u64, length: length as u32, lkey })
        }
    }

    /// All of its bytes, if it has any.
    fn contents(&self) -> Option<Vec<u8>> {
        match &self.backing {
            Backing::Pages(pages) => Some(pages.read(0, REGION_BYTES)),
            Backing::Device(memory) => Some(memory.read(REGION_OFFSET, REGION_BYTES)),
            Backing::File(file) => {
                let mut bytes = vec![0; REGION_BYTES];
                file.read_exact_at(&mut bytes, REGION_OFFSET).expect("the file");
                Some(bytes)
            }
            Backing::Nothing => None,
        }
    }
}

/// Two QPs for one kind of transfer.
struct Carrier {
    connection: Connection,
    transfer: Transfer,
}

fn open(apis: Apis) -> Result<Fixture> {
    let cap = ibv_qp_cap { max_send_sge: 3, max_recv_sge: 3, ..Options::default().cap };
    Fixture::open(Options { apis, cap, two_cqs: true, ..Default::default() })
}

impl Carrier {
    fn new(fixture: &Fixture, transfer: Transfer) -> Result<Self> {
        let srq = (transfer == Transfer::SharedReceive).then(|| fixture.pd.create_srq(8, 3)).transpose()?;
        let fixture = Fixture { srq, ..fixture.clone() };
        // Only with every request signaled does ConnectX return read data in the CQE.
        let spec = QpSpec { signal_all: true, ..fixture.spec(IBV_QPT_RC) };
        Ok(Self { connection: fixture.connect_in(&fixture.pd, &spec)?, transfer })
    }

    /// Starts to bring `length` new bytes to `pieces`, and gives them.
    fn start(&self, pieces: &[Sge], length: usize) -> Result<Vec<u8>> {
        let (connection, (bytes, source)) = (&self.connection, self.connection.load(length));
        let remote = connection.source.remote(0);
        match self.transfer {
            Transfer::Read => connection.post_one(Op::Read(remote), pieces, 0)?,
            Transfer::Atomic => connection.post_one(Op::FetchAdd(remote, 0), pieces, 0)?,
            Transfer::Receive | Transfer::SharedReceive => {
                connection.post_message(0, Op::Send, &source, pieces)?;
                connection.successes(1)?;
            }
        }
        Ok(bytes)
    }

    /// Polls the completion that may hold the bytes.
    fn finish(&self) -> ibv_wc_status {
        let (connection, is_send) =
            (&self.connection, matches!(self.transfer, Transfer::Read | Transfer::Atomic));
        connection.take(if is_send { &connection.send_cq } else { &connection.receive_cq }, 1)[0].status
    }

    /// Checks that `length` bytes land at `offset` in the region, and that nothing else in it changes.
    #[track_caller]
    fn assert_lands(&self, region: &Region, offset: usize, length: usize) -> Result<()> {
        let (mut expected, bytes) = (region.contents(), self.start(&[region.sge(offset, length)], length)?);
        assert_eq!(status_text(self.finish()), "success", "{:?} of {length} bytes", self.transfer);
        expected.iter_mut().for_each(|all| all[offset..][..length].copy_from_slice(&bytes));
        assert!(region.contents() == expected, "{:?} of {length} bytes did not land", self.transfer);
        Ok(())
    }

    /// Checks a message whose first and last 5 bytes go to an ordinary region, and whose middle goes to `region`.
    #[track_caller]
    fn assert_scatters(&self, region: &Region) -> Result<()> {
        let (mut expected, target) = (region.contents(), &self.connection.target);
        let bytes = self.start(&[target.sge(0, 5), region.sge(301, 11), target.sge(5, 5)], 21)?;
        assert_eq!(status_text(self.finish()), "success", "{:?} in three pieces", self.transfer);
        expected.iter_mut().for_each(|all| all[301..312].copy_from_slice(&bytes[5..16]));
        assert!(region.contents() == expected, "the middle of a {:?} did not land", self.transfer);
        assert_eq!(target.read(0, 10), [&bytes[..5], &bytes[16..]].concat(), "{:?}", self.transfer);
        Ok(())
    }

    #[track_caller]
    fn assert_all_land(&self, region: &Region) -> Result<()> {
        if self.transfer == Transfer::Atomic {
            return [0, 72, REGION_BYTES - 8]
                .into_iter()
                .try_for_each(|offset| self.assert_lands(region, offset, 8));
        }
        for length in LENGTHS {
            [0, 67, REGION_BYTES - length]
                .into_iter()
                .try_for_each(|offset| self.assert_lands(region, offset, length))?;
        }
        self.assert_scatters(region)
    }
}

#[track_caller]
fn assert_untouched(bystander: &Buffer) {
    assert!(
        bystander.read(0, REGION_BYTES) == [0; REGION_BYTES],
        "bytes went to the CPU's address of the iova"
    );
}

/// For QPs that were made before the region, and after it.
pub fn translated_region(apis: Apis, kind: &str) -> Result<()> {
    for transfer in TRANSFERS {
        let (fixture, bystander) = (open(apis)?, Buffer::new(REGION_BYTES)?);
        let earlier = Carrier::new(&fixture, transfer)?;
        let region = Region::new(&fixture, kind, &bystander)?;
        for carrier in [&earlier, &Carrier::new(&fixture, transfer)?] {
            carrier.assert_all_land(&region)?;
            assert_untouched(&bystander);
        }
    }
    Ok(())
}

/// A program deregisters a region with its own iova, and only then drains the CQ. The iova is still no CPU address.
pub fn deregistered_region(apis: Apis) -> Result<()> {
    for transfer in [Transfer::Receive, Transfer::SharedReceive] {
        let (fixture, bystander) = (open(apis)?, Buffer::new(REGION_BYTES)?);
        let (carrier, region) =
            (Carrier::new(&fixture, transfer)?, Region::new(&fixture, "iova", &bystander)?);
        carrier.start(&[region.sge(0, SHORT)], SHORT)?;
        region.handle.destroy()?;
        carrier.finish();
        assert_untouched(&bystander);
    }
    Ok(())
}

/// The CPU cannot reach a dma-buf. A QP that already gets data inside CQEs fails the request, and a later one works.
pub fn dma_buf(apis: Apis) -> Result<()> {
    for transfer in TRANSFERS {
        let (fixture, bystander) = (open(apis)?, Buffer::new(REGION_BYTES)?);
        let earlier = Carrier::new(&fixture, transfer)?;
        let region = Region::new(&fixture, "dma-buf", &bystander)?;
        Carrier::new(&fixture, transfer)?.assert_all_land(&region)?;
        if transfer != Transfer::Atomic {
            earlier.assert_lands(&region, 0, 1000)?;
        }
        let before = region.contents();
        earlier.start(&[region.sge(0, 8)], 8)?;
        assert_ne!(earlier.finish(), IBV_WC_SUCCESS, "{transfer:?}");
        assert!(region.contents() == before, "{transfer:?}");
        assert_untouched(&bystander);
        let explanation = last_explanation().unwrap_or_default();
        assert!(explanation.contains("dma-buf"), "{explanation:?} does not name the cause");
    }
    Ok(())
}
