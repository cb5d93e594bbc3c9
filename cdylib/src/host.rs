//! One loaded libibverbs: its private functions, and the layout of its private structures.
//!
//! A process can hold several, of different releases, because Python wheels bundle their own.

use std::ffi::{CStr, c_int, c_void};
use std::mem::offset_of;
use std::ptr::{self, NonNull};

use ferroce_provider::ForkGuard;
use ferroce_provider::ffi::ResolveNeighbour;
use ferroce_verbs_abi::{ibv_context, ibv_port_attr, ibv_qp, ibv_qp_ex, verbs_context};

use crate::dynlink::{SharedObject, Symbol};
use crate::private_abi::VerbsDevice;
use crate::slots::{ROOM, Slot};

/// One version of the private interface.
pub struct Interface {
    /// The symbol version of its functions.
    pub version: &'static CStr,
    /// The name of the function that providers register with.
    pub register: &'static CStr,
    /// The version alone does not fix the layout. These are the releases that changed it, newest first, each with
    /// a symbol that it was the first to export.
    releases: &'static [(u8, &'static CStr)],
}

const ALWAYS: &CStr = c"ibv_open_device";

pub const INTERFACES: [Interface; 7] = {
    const fn interface(
        version: &'static CStr,
        register: &'static CStr,
        releases: &'static [(u8, &'static CStr)],
    ) -> Interface {
        Interface { version, register, releases }
    }
    [
        interface(
            c"IBVERBS_PRIVATE_25",
            c"verbs_register_driver_25",
            &[(31, c"ibv_import_device"), (28, ALWAYS)],
        ),
        interface(c"IBVERBS_PRIVATE_33", c"verbs_register_driver_33", &[(33, ALWAYS)]),
        interface(
            c"IBVERBS_PRIVATE_34",
            c"verbs_register_driver_34",
            &[
                (49, c"ibv_wr_opcode_str"),
                (36, c"ibv_query_qp_data_in_order"),
                (35, c"ibv_import_dm"),
                (34, ALWAYS),
            ],
        ),
        interface(c"IBVERBS_PRIVATE_57", c"verbs_register_driver_57", &[(57, ALWAYS)]),
        interface(
            c"IBVERBS_PRIVATE_59",
            c"verbs_register_driver_59",
            &[(62, c"ibv_query_port_speed"), (59, ALWAYS)],
        ),
        interface(c"IBVERBS_PRIVATE_64", c"verbs_register_driver_64", &[(64, ALWAYS)]),
        interface(c"IBVERBS_PRIVATE_65", c"verbs_register_driver_65", &[(65, ALWAYS)]),
    ]
};

/// `_verbs_init_and_alloc_context`. It closes `cmd_fd` if it fails.
type AllocContext = unsafe extern "C" fn(
    device: *mut VerbsDevice,
    cmd_fd: c_int,
    size: usize,
    verbs_context_offset: usize,
    driver_id: u32,
) -> *mut u8;

/// A libibverbs whose layout we know.
pub struct Host {
    /// The oldest release with the same layout.
    pub release: u8,
    pub register: unsafe extern "C" fn(*const c_void),
    pub alloc_context: AllocContext,
    pub set_ops: unsafe extern "C" fn(*mut u8, *const *const ()),
    pub uninit_context: unsafe extern "C" fn(*mut u8),
    pub fork_guard: ForkGuard,
    pub resolve_neighbour: ResolveNeighbour,
    /// How many bytes of `verbs_context` come before its `ibv_context`.
    pub context_prefix: usize,
    /// Where `verbs_qp` has its `comp_mask`: right behind that release's `ibv_qp_ex`.
    pub qp_mask_offset: usize,
}

/// In `verbs_qp.comp_mask`: the QP has the functions of `ibv_wr_*`.
pub const QP_IS_EXTENDED: u32 = 1 << 1;

impl Host {
    /// Learns the layout of a libibverbs, or says why it is not one that we know.
    ///
    /// # Safety
    /// Whatever `library` exports under libibverbs' names must have libibverbs' prototypes.
    pub unsafe fn examine(library: SharedObject) -> Result<Self, &'static str> {
        let interface = INTERFACES
            .iter()
            .find(|interface| library.symbol_with_version(interface.register, interface.version).is_some())
            .ok_or("this libibverbs has another version of the provider interface")?;
        // SAFETY: the caller's promise.
        unsafe {
            let mut host = Self::link(library, interface)
                .ok_or("this libibverbs lacks a function that providers need")?;
            host.context_prefix =
                host.probe_context().ok_or("this libibverbs has another table of operations")?;
            host.qp_mask_offset = probe_qp(library).ok_or("this libibverbs has another layout of QPs")?;
            Ok(host)
        }
    }

    /// # Safety
    /// `library` must be a libibverbs.
    unsafe fn link(library: SharedObject, interface: &Interface) -> Option<Self> {
        // SAFETY: none of these prototypes has changed in any release that we know.
        unsafe {
            Some(Self {
                release: interface.releases.iter().find(|(_, marker)| library.symbol(marker).is_some())?.0,
                register: library.symbol(interface.register)?.function(),
                alloc_context: library.symbol(c"_verbs_init_and_alloc_context")?.function(),
                set_ops: library.symbol(c"verbs_set_ops")?.function(),
                uninit_context: library.symbol(c"verbs_uninit_context")?.function(),
                fork_guard: ForkGuard::new(
                    library.symbol(c"ibv_dontfork_range")?.function(),
                    library.symbol(c"ibv_dofork_range")?.function(),
                ),
                resolve_neighbour: interposable(library, c"ibv_resolve_eth_l2_from_gid")?.function(),
                context_prefix: 0,
                qp_mask_offset: 0,
            })
        }
    }

    /// Gives a scratch context a table of distinct tags, and checks that those which land in public fields
    /// land where we expect. Returns how many bytes come before the `ibv_context`.
    ///
    /// # Safety
    /// The functions in `self` must be those of a libibverbs.
    unsafe fn probe_context(&self) -> Option<usize> {
        const WORDS: usize = 512;
        // The extra reference keeps libibverbs from freeing a device that is on our stack.
        let mut device = VerbsDevice { refcount: 1, ..Default::default() };
        let tags: [*const (); ROOM] = std::array::from_fn(|index| ptr::without_provenance(index + 1));
        // SAFETY: without a file the calls only fill in memory. The context and the table are larger than any
        // release's, and nothing calls a tag.
        let words = unsafe {
            let context =
                NonNull::new((self.alloc_context)(&mut device, -1, WORDS * size_of::<usize>(), 0, 0))?;
            (self.set_ops)(context.as_ptr(), tags.as_ptr());
            let words = context.cast::<[usize; WORDS]>().read();
            (self.uninit_context)(context.as_ptr());
            libc::free(context.as_ptr().cast());
            words
        };
        let prefix = words.iter().position(|&word| word == (&raw const device).addr())? * size_of::<usize>();
        let word = |offset: usize| {
            let at = (prefix + offset).checked_sub(offset_of!(verbs_context, context))?;
            words.get(at / size_of::<usize>()).copied()
        };
        let sized = word(offset_of!(verbs_context, sz)) == Some(prefix + size_of::<ibv_context>());
        let placed =
            PUBLIC_SLOTS.iter().all(|&(slot, offset)| word(offset) == Some(slot.index(self.release) + 1));
        (sized && placed).then_some(prefix)
    }

    /// The size of this release's `ibv_port_attr`.
    pub fn port_attr_bytes(&self) -> usize {
        if self.release >= 49 {
            size_of::<ibv_port_attr>()
        } else {
            offset_of!(ibv_port_attr, active_speed_ex)
        }
    }
}

/// A public function of `library`, unless a preloaded library replaces it, as it could for a stock provider.
fn interposable(library: SharedObject, name: &CStr) -> Option<Symbol> {
    let is_replacement =
        |global: &Symbol| SharedObject::all_libibverbs().all(|copy| copy.symbol(name) != Some(*global));
    Symbol::global(name).filter(is_replacement).or_else(|| library.symbol(name))
}

/// Slots from all along the table, and the public field that `verbs_set_ops` copies each to.
const PUBLIC_SLOTS: [(Slot, usize); 12] = [
    (Slot::alloc_dm, offset_of!(verbs_context, alloc_dm)),
    (Slot::bind_mw, offset_of!(verbs_context, context.ops.bind_mw)),
    (Slot::create_qp_ex, offset_of!(verbs_context, create_qp_ex)),
    (Slot::dealloc_td, offset_of!(verbs_context, dealloc_td)),
    (Slot::destroy_wq, offset_of!(verbs_context, destroy_wq)),
    (Slot::free_dm, offset_of!(verbs_context, free_dm)),
    (Slot::modify_cq, offset_of!(verbs_context, modify_cq)),
    (Slot::post_send, offset_of!(verbs_context, context.ops.post_send)),
    (Slot::query_device_ex, offset_of!(verbs_context, query_device_ex)),
    (Slot::query_rt_values, offset_of!(verbs_context, query_rt_values)),
    (Slot::reg_dm_mr, offset_of!(verbs_context, reg_dm_mr)),
    (Slot::req_notify_cq, offset_of!(verbs_context, context.ops.req_notify_cq)),
];

/// Finds `verbs_qp.comp_mask`, which moved in releases 44 and 45. No symbol tells those apart, so we set one word
/// at a time until `ibv_qp_to_qp_ex` takes the QP for an extended one.
///
/// # Safety
/// `library` must be a libibverbs.
unsafe fn probe_qp(library: SharedObject) -> Option<usize> {
    // SAFETY: this is its prototype.
    let to_extended: unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex =
        unsafe { library.symbol(c"ibv_qp_to_qp_ex")?.function() };
    let known =
        [offset_of!(ibv_qp_ex, wr_atomic_write), offset_of!(ibv_qp_ex, wr_flush), size_of::<ibv_qp_ex>()];
    known.into_iter().find(|offset| {
        let mut qp = [0u64; 128];
        qp[offset / size_of::<u64>()] = QP_IS_EXTENDED.into();
        // SAFETY: the function reads one word of a structure far smaller than this.
        !unsafe { to_extended(qp.as_mut_ptr().cast()) }.is_null()
    })
}
