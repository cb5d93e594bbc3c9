//! Answers of hns kernel drivers that the emulator does not have.
//!
//! Where stock 65 would misread an answer, it gets the same facts in Linux's layout. The NIC must then get the same
//! bytes from both providers.

use super::commands::write_command;
use crate::transcript::cover;
use ferroce_emulator::Errno;
use ferroce_emulator::linux::uverbs::{Bundle, Value};
use ferroce_kernel_abi::uverbs::*;

/// The priority that the kernel derives from every traffic class.
const PRIORITY: u8 = 5;
/// `HNS_ROCE_TC_MAP_MODE_DSCP`.
const DSCP_MODE: u8 = 1;

/// Offsets in `struct hns_roce_ib_alloc_ucontext_resp`.
const SRQ_TAB_SIZE: usize = 8;
const CONFIG: usize = 16;
const CONGEST_TYPE: usize = 24;
/// `HNS_ROCE_RSP_EXSGE_FLAGS`, in `config`.
const EXSGE: u8 = 1;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum HnsKernel {
    /// Linux 5.13 to 6.2: data may come inside a receive WQE, and the context's answer does not say so
    UnannouncedInline,
    /// The kernel derives an address handle's service level from its traffic class
    Dscp,
    /// As `dscp`, but the answer has openEuler's layout
    OpeneulerDscp,
    /// With `--kernel 5.10`: openEuler's 5.10, which has `srq_tab_size` but no extended MODIFY_QP
    OpeneulerPlainModify,
}

impl HnsKernel {
    /// Changes the driver's part of an answer.
    pub(super) fn answer(self, bundle: &mut Bundle, is_ferroce: bool) {
        let command = write_command(bundle).map(|command| command & IB_USER_VERBS_CMD_COMMAND_MASK);
        let is_context = (bundle.object, bundle.method) == (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT);
        let mut answer = match bundle.value(UVERBS_ATTR_UHW_OUT) {
            Some(Value::Output { written: Some(bytes), .. }) => bytes.clone(),
            _ => Vec::new(),
        };
        match (self, command) {
            (Self::UnannouncedInline, _) if is_context && is_ferroce => {
                answer[CONFIG] &= EXSGE;
                answer.truncate(CONGEST_TYPE);
            }
            (Self::OpeneulerPlainModify, _) if is_context && is_ferroce => {
                answer.resize(SRQ_TAB_SIZE, 0);
                answer.extend(0x1_0000u32.to_ne_bytes());
            }
            (Self::OpeneulerDscp, Some(IB_USER_VERBS_CMD_CREATE_AH)) if is_ferroce => {
                answer = vec![PRIORITY, DSCP_MODE, 0, 0, 0, 0, 0, 0];
            }
            (Self::Dscp | Self::OpeneulerDscp, Some(IB_USER_VERBS_CMD_CREATE_AH)) => {
                answer.splice(6.., [PRIORITY, DSCP_MODE]);
            }
            _ => return,
        }
        cover("answers of another hns kernel");
        bundle.driver_respond(&answer[..]);
    }

    /// Whether this is ferroce's try of the command that the kernel withholds. The emulator lends stock that command.
    pub(super) fn is_withheld(self, bundle: &Bundle, result: Result<(), Errno>) -> bool {
        self == Self::OpeneulerPlainModify
            && write_command(bundle) == Some(IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_MODIFY_QP)
            && result == Err(Errno::OPNOTSUPP)
    }
}
