//! Whatever the kernel answers, the provider neither crashes nor leaves its buffers.

use ferroce_emulator::linux::uverbs::{Bundle, Value};
use ferroce_kernel_abi::uverbs::*;

use super::{Step, Tally, session};
use crate::{Rig, SPY, hold};

/// The kernel has to be believed in two things: the handles that it gives, and how many events a queue has had.
fn believed_bytes(bundle: &Bundle, attribute: u32) -> usize {
    let command = || bundle.get::<u64>(UVERBS_ATTR_WRITE_CMD) as u32;
    match (bundle.object, bundle.method) {
        (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY)
        | (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY)
        | (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_DESTROY) => usize::MAX,
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) if attribute == UVERBS_ATTR_CORE_OUT => {
            match command() {
                IB_USER_VERBS_CMD_ALLOC_PD
                | IB_USER_VERBS_CMD_REG_MR
                | IB_USER_VERBS_CMD_ALLOC_MW
                | IB_USER_VERBS_CMD_CREATE_AH
                | IB_USER_VERBS_CMD_OPEN_XRCD => size_of::<u32>(),
                _ => 0,
            }
        }
        _ => 0,
    }
}

/// A step names an answer, a place in it, and what to put there.
pub fn run(rig: &Rig, steps: &[Step]) -> Tally {
    let (steps, mut ordinal) = (steps.to_vec(), 0);
    *hold(&SPY.answers) = Some(Box::new(move |bundle| {
        let believed = Vec::from_iter(bundle.attributes.iter().map(|&(id, _)| believed_bytes(bundle, id)));
        for ((_, value), believed) in bundle.attributes.iter_mut().zip(believed) {
            let Value::Output { written: Some(bytes), .. } = value else { continue };
            let Some(bytes @ [_, ..]) = bytes.get_mut(believed..) else { continue };
            for &[_, place, how, byte] in steps.iter().filter(|step| step[0] % 64 == ordinal % 64) {
                let place = (usize::from(place) | usize::from(how >> 6) << 8) % bytes.len();
                match how % 4 {
                    0 => bytes[place] = byte,
                    1 => bytes[place] ^= 1 << (byte % 8),
                    word => {
                        bytes.chunks_mut(4).nth(place / 4).unwrap().fill(if word == 2 { 0 } else { 0xff })
                    }
                }
            }
            ordinal = ordinal.wrapping_add(1u8);
        }
    }));
    let mut tally = Tally::default();
    tally.count(session::run(rig).is_ok());
    *hold(&SPY.answers) = None;
    tally
}
