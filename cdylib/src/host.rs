//! The libibverbs that this process has loaded, and the layout of its private interface.

use std::ffi::{CStr, c_int, c_void};
use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use ferroce_provider::device::Library;
use ferroce_provider::explain::{Level, log};
use ferroce_provider::hw::ForkGuard;
use ferroce_verbs_abi::{ibv_context, ibv_port_attr, ibv_qp, ibv_qp_ex, verbs_context};

use crate::device::VerbsDevice;
use crate::slots::{ROOM, Slot};

/// One version of the private interface. The number alone does not fix the layout, so each has a list of
/// releases, newest first, with the public symbol that each was the first to have.
pub struct Interface {
    pub version: &'static CStr,
    pub register: &'static CStr,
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

/// A library that the process has loaded. The handle is never closed, as we keep pointers into it.
#[derive(Clone, Copy)]
pub struct Loaded(NonNull<c_void>);

impl Loaded {
    pub fn find(name: &CStr) -> Option<Self> {
        // SAFETY: with RTLD_NOLOAD, no code runs.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).map(Self)
    }

    pub fn libibverbs() -> Option<Self> {
        Self::find(c"libibverbs.so.1")
    }

    /// # Safety
    /// `F` must be the type of a pointer to the function.
    pub unsafe fn function<F>(self, name: &CStr) -> Option<F> {
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe {
            NonNull::new(libc::dlsym(self.0.as_ptr(), name.as_ptr()))
                .map(|address| std::mem::transmute_copy(&address))
        }
    }

    /// The function as the dynamic linker would bind it for a provider that imports it.
    ///
    /// # Safety
    /// As for [`Self::function`].
    unsafe fn imported<F>(self, name: &CStr) -> Option<F> {
        // SAFETY: a null name opens the program, which is loaded. The caller vouches for the type.
        unsafe {
            let program = NonNull::new(libc::dlopen(std::ptr::null(), libc::RTLD_LAZY)).map(Self);
            program.and_then(|program| program.function(name)).or_else(|| self.function(name))
        }
    }

    fn has(self, name: &CStr) -> bool {
        // SAFETY: the address is not called.
        unsafe { self.function::<NonNull<c_void>>(name) }.is_some()
    }
}

/// `_verbs_init_and_alloc_context`: the device, its file, the size to allocate, the offset of the
/// `verbs_context` in that, and the driver id. It closes the file if it fails.
type AllocContext = unsafe extern "C" fn(*mut VerbsDevice, c_int, usize, usize, u32) -> *mut u8;

/// A libibverbs whose layout we know.
pub struct Host {
    /// The oldest release with the same layout.
    pub release: u8,
    pub register: unsafe extern "C" fn(*const c_void),
    pub alloc_context: AllocContext,
    pub set_ops: unsafe extern "C" fn(*mut u8, *const *const ()),
    pub uninit_context: unsafe extern "C" fn(*mut u8),
    pub library: Library,
    /// How many bytes of `verbs_context` come before its `ibv_context`.
    pub context_prefix: usize,
    /// Where `verbs_qp` has its `comp_mask`: right behind that release's `ibv_qp_ex`.
    pub qp_mask_offset: usize,
}

/// In `verbs_qp.comp_mask`: the QP has the functions of `ibv_wr_*`.
pub const QP_IS_EXTENDED: u32 = 1 << 1;

static HOST: OnceLock<Option<Host>> = OnceLock::new();

impl Host {
    /// Examines libibverbs, once it is loaded.
    pub fn find() -> Option<&'static Self> {
        let library = Loaded::libibverbs()?;
        let complain = |why| {
            log(
                Level::Warn,
                format_args!(
                    "standing aside for the stock providers: {why}. ferroce knows rdma-core 28 to 65."
                ),
            )
        };
        HOST.get_or_init(|| Self::examine(library).map_err(complain).ok()).as_ref()
    }

    /// For code that libibverbs calls, which it does only after we have registered.
    pub fn get() -> &'static Self {
        HOST.get().and_then(Option::as_ref).expect("ferroce has registered")
    }

    fn examine(library: Loaded) -> Result<Self, &'static str> {
        let versioned = |interface: &&Interface| {
            // SAFETY: the handle is open.
            !unsafe {
                libc::dlvsym(library.0.as_ptr(), interface.register.as_ptr(), interface.version.as_ptr())
            }
            .is_null()
        };
        let interface = INTERFACES
            .iter()
            .find(versioned)
            .ok_or("this libibverbs has another version of the provider interface")?;
        let mut host =
            Self::link(library, interface).ok_or("this libibverbs lacks a function that providers need")?;
        host.context_prefix =
            host.probe_context().ok_or("this libibverbs has another table of operations")?;
        host.qp_mask_offset = probe_qp(library).ok_or("this libibverbs has another layout of QPs")?;
        Ok(host)
    }

    fn link(library: Loaded, interface: &Interface) -> Option<Self> {
        // SAFETY: none of these prototypes has changed in any release that we know.
        unsafe {
            Some(Self {
                release: interface.releases.iter().find(|(_, marker)| library.has(marker))?.0,
                register: library.function(interface.register)?,
                alloc_context: library.function(c"_verbs_init_and_alloc_context")?,
                set_ops: library.function(c"verbs_set_ops")?,
                uninit_context: library.function(c"verbs_uninit_context")?,
                library: Library {
                    fork_guard: ForkGuard {
                        keep: library.function(c"ibv_dontfork_range")?,
                        release: library.function(c"ibv_dofork_range")?,
                    },
                    resolve_neighbour: library.imported(c"ibv_resolve_eth_l2_from_gid")?,
                },
                context_prefix: 0,
                qp_mask_offset: 0,
            })
        }
    }

    /// Gives a scratch context a table of distinct tags, and checks that those which land in public fields
    /// land where we expect. Returns the context's prefix.
    fn probe_context(&self) -> Option<usize> {
        const WORDS: usize = 512;
        let mut device = VerbsDevice::scratch();
        let tags: [*const (); ROOM] = std::array::from_fn(|index| ptr::without_provenance(index + 1));
        // SAFETY: without a file the calls only fill in memory, of which there is plenty. Nothing calls a tag.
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

/// No symbol tells releases 43, 44 and 45 apart, but `ibv_qp_to_qp_ex` shows which word it reads.
fn probe_qp(library: Loaded) -> Option<usize> {
    // SAFETY: this is its prototype.
    let to_extended: unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex =
        unsafe { library.function(c"ibv_qp_to_qp_ex") }?;
    let known =
        [offset_of!(ibv_qp_ex, wr_atomic_write), offset_of!(ibv_qp_ex, wr_flush), size_of::<ibv_qp_ex>()];
    known.into_iter().find(|offset| {
        let mut qp = [0u64; 128];
        qp[offset / size_of::<u64>()] = QP_IS_EXTENDED.into();
        // SAFETY: the function reads one word of a structure far smaller than this.
        !unsafe { to_extended(qp.as_mut_ptr().cast()) }.is_null()
    })
}
