//! Kernel commands, with addresses and handles normalised.

use crate::model::Family;
use crate::transcript::cover;
use ferroce_emulator::Errno;
use ferroce_emulator::linux::uverbs::{Bundle, Value};
use ferroce_kernel_abi::uverbs::*;
use ferroce_kernel_abi::{hns, mlx4, mlx5};
use std::collections::HashMap;
use std::mem::offset_of;

/// Names a context's objects by the order of their making, leaving out those of the driver's own kinds.
#[derive(Default)]
pub struct Handles {
    names: HashMap<u32, u32>,
    made: u32,
}

impl Handles {
    fn add(&mut self, handle: u32) {
        self.made += 1;
        self.names.insert(handle, self.made);
    }

    fn name(&self, handle: u32) -> u32 {
        self.names.get(&handle).copied().unwrap_or(handle)
    }
}

/// A field whose value may differ between two processes, by its offset.
#[derive(Clone, Copy)]
enum Field {
    /// Only its being null counts. The emulator checks what it points to.
    Address(usize),
    Handle(usize),
    /// This many bytes that the kernel ignores or the provider is free to choose. The manual lists them.
    Free(usize, usize),
}
use Field::{Address, Free, Handle};

/// A command's name, the special fields of its core and driver parts, and where its response has a new handle.
#[derive(Default)]
struct Form {
    name: &'static str,
    core: Vec<Field>,
    driver: Vec<Field>,
    creates: Option<usize>,
}

macro_rules! fields {
    ($type:ty: $($kind:ident $field:ident $($length:literal)?),*) => {
        vec![$($kind(offset_of!($type, $field) $(, $length)?)),*]
    };
}

/// The form of a `write` command, or `None` if it only asks about the device.
fn write_form(command: u32, family: Family) -> Option<Form> {
    let form = |name, core| Form { name, core, ..Default::default() };
    let creating = |name, core| Form { creates: Some(0), ..form(name, core) };
    Some(match command & IB_USER_VERBS_CMD_COMMAND_MASK {
        IB_USER_VERBS_CMD_QUERY_DEVICE | IB_USER_VERBS_CMD_QUERY_PORT => return None,
        IB_USER_VERBS_CMD_ALLOC_PD => creating("alloc_pd", vec![Free(0, 8)]),
        IB_USER_VERBS_CMD_REG_MR => {
            creating("reg_mr", fields!(ib_uverbs_reg_mr: Free response 8, Handle pd_handle))
        }
        IB_USER_VERBS_CMD_REREG_MR => {
            form("rereg_mr", fields!(ib_uverbs_rereg_mr: Free response 8, Handle mr_handle, Handle pd_handle))
        }
        IB_USER_VERBS_CMD_ALLOC_MW => {
            creating("alloc_mw", fields!(ib_uverbs_alloc_mw: Free response 8, Handle pd_handle))
        }
        IB_USER_VERBS_CMD_CREATE_AH => creating(
            "create_ah",
            fields!(ib_uverbs_create_ah: Free response 8, Free user_handle 8, Handle pd_handle),
        ),
        IB_USER_VERBS_CMD_OPEN_XRCD => creating("open_xrcd", vec![Free(0, 8)]),
        IB_USER_VERBS_CMD_OPEN_QP => creating(
            "open_qp",
            fields!(ib_uverbs_open_qp: Free response 8, Address user_handle, Handle pd_handle),
        ),
        IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => form("create_comp_channel", vec![Free(0, 8)]),
        IB_USER_VERBS_CMD_RESIZE_CQ => Form {
            driver: if family == Family::Hns { Vec::new() } else { vec![Address(0)] },
            ..form("resize_cq", fields!(ib_uverbs_resize_cq: Free response 8, Handle cq_handle))
        },
        IB_USER_VERBS_EX_CMD_MODIFY_CQ => form("modify_cq", vec![Handle(0)]),
        IB_USER_VERBS_CMD_MODIFY_QP => form("modify_qp", fields!(ib_uverbs_modify_qp: Handle qp_handle)),
        IB_USER_VERBS_CMD_QUERY_QP => {
            form("query_qp", fields!(ib_uverbs_query_qp: Free response 8, Handle qp_handle))
        }
        IB_USER_VERBS_CMD_MODIFY_SRQ => form("modify_srq", vec![Handle(0)]),
        IB_USER_VERBS_CMD_QUERY_SRQ => {
            form("query_srq", fields!(ib_uverbs_query_srq: Free response 8, Handle srq_handle))
        }
        IB_USER_VERBS_CMD_ATTACH_MCAST => {
            form("attach_mcast", fields!(ib_uverbs_attach_mcast: Handle qp_handle))
        }
        IB_USER_VERBS_CMD_DETACH_MCAST => {
            form("detach_mcast", fields!(ib_uverbs_detach_mcast: Handle qp_handle))
        }
        _ => form("another write command", Vec::new()),
    })
}

/// The form of an `ioctl` method, or `None` if it only asks about the device or belongs to the driver.
fn method_form(bundle: &Bundle, family: Family) -> Option<Form> {
    let form = |name, driver| Form { name, driver, ..Default::default() };
    Some(match (bundle.object, bundle.method, family) {
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, _) => form("get_context", Vec::new()),
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT, _) => form("query_context", Vec::new()),
        (UVERBS_OBJECT_DEVICE | UVERBS_OBJECT_ASYNC_EVENT | DRIVER_OBJECTS.., ..) => return None,
        (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, Family::Mlx5) => form(
            "create_cq",
            fields!(mlx5::mlx5_ib_create_cq: Address buf_addr, Address db_addr, Free uar_page_index 2),
        ),
        (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, _) => {
            form("create_cq", fields!(mlx4::mlx4_ib_create_cq: Address buf_addr, Address db_addr))
        }
        (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE, _) => form(
            "create_qp",
            match family {
                Family::Mlx5 => {
                    fields!(mlx5::mlx5_ib_create_qp: Address buf_addr, Address db_addr, Free uidx 4, Free bfreg_index 4)
                }
                Family::Mlx4 => fields!(mlx4::mlx4_ib_create_qp: Address buf_addr, Address db_addr),
                Family::Hns => {
                    fields!(hns::hns_roce_ib_create_qp: Address buf_addr, Address db_addr, Address sdb_addr)
                }
            },
        ),
        (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE, _) => form(
            "create_srq",
            match family {
                Family::Mlx5 => {
                    fields!(mlx5::mlx5_ib_create_srq: Address buf_addr, Address db_addr, Free uidx 4)
                }
                Family::Mlx4 => fields!(mlx4::mlx4_ib_create_srq: Address buf_addr, Address db_addr),
                Family::Hns => {
                    fields!(hns::hns_roce_ib_create_srq: Address buf_addr, Address db_addr, Address que_addr)
                }
            },
        ),
        (UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC, _) => form("alloc_dm", Vec::new()),
        (UVERBS_OBJECT_MR, UVERBS_METHOD_DM_MR_REG, _) => form("reg_dm_mr", Vec::new()),
        (UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR, _) => form("advise_mr", Vec::new()),
        (UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, _) => form("reg_dmabuf_mr", Vec::new()),
        (UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR, _) => form("query_mr", Vec::new()),
        (UVERBS_OBJECT_PD, DRIVER_OBJECTS.., _) => form("query_pd", Vec::new()),
        (UVERBS_OBJECT_DM, DRIVER_OBJECTS.., _) => form("query_dm", Vec::new()),
        _ => form("destroy", Vec::new()),
    })
}

/// Objects and attributes from this number on are a driver's own.
const DRIVER_OBJECTS: u32 = 1 << UVERBS_ID_NS_SHIFT;

/// The attributes of a creating method that hold a pointer, and those that hold a descriptor.
fn special_attributes(bundle: &Bundle) -> (&'static [u32], &'static [u32]) {
    match (bundle.object, bundle.method) {
        (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE) => (
            &[UVERBS_ATTR_CREATE_CQ_USER_HANDLE],
            &[UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, UVERBS_ATTR_CREATE_CQ_EVENT_FD],
        ),
        (UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR) => (&[UVERBS_ATTR_REG_DMABUF_MR_FD], &[]),
        (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE) => {
            (&[UVERBS_ATTR_CREATE_QP_USER_HANDLE], &[UVERBS_ATTR_CREATE_QP_EVENT_FD])
        }
        (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE) => {
            (&[UVERBS_ATTR_CREATE_SRQ_USER_HANDLE], &[UVERBS_ATTR_CREATE_SRQ_EVENT_FD])
        }
        _ => (&[], &[]),
    }
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// The bytes in words, without the zeros at their end: the kernel takes what is missing as zero.
fn normalised(bytes: &[u8], fields: &[Field], handles: &Handles) -> String {
    let mut bytes = bytes.to_vec();
    for &field in fields {
        let (offset, new) = match field {
            Address(offset) => (
                offset,
                vec![if bytes.iter().skip(offset).take(8).all(|&byte| byte == 0) { 0 } else { 0xaa }; 8],
            ),
            Handle(offset) => {
                (offset, handles.name(word(&bytes, offset).unwrap_or(0)).to_ne_bytes().to_vec())
            }
            Free(offset, length) => (offset, vec![0; length]),
        };
        bytes.iter_mut().skip(offset).zip(new).for_each(|(byte, new)| *byte = new);
    }
    bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
    bytes.chunks(4).map(hex::encode).collect::<Vec<_>>().join(".")
}

fn has_write_form(bundle: &Bundle) -> bool {
    (bundle.object, bundle.method) == (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE)
}

/// The number of the `write` command that the bundle carries, if it carries one.
pub fn write_command(bundle: &Bundle) -> Option<u32> {
    has_write_form(bundle).then(|| bundle.get(UVERBS_ATTR_WRITE_CMD))
}

pub fn queries_qp(bundle: &Bundle) -> bool {
    write_command(bundle) == Some(IB_USER_VERBS_CMD_QUERY_QP)
}

/// The line for a command, unless it is one that is left out.
pub fn describe(
    family: Family,
    handles: &mut Handles,
    bundle: &Bundle,
    result: Result<(), Errno>,
) -> Option<String> {
    let by_number = has_write_form(bundle);
    let form = if by_number {
        write_form(bundle.get(UVERBS_ATTR_WRITE_CMD), family)
    } else {
        method_form(bundle, family)
    };
    // libibverbs sends a command that is too short, to learn whether the kernel has `ioctl`.
    let form = form.filter(|_| result != Err(Errno::NOSPC))?;
    if form.name == "get_context" {
        *handles = Handles::default();
        // Stock mlx5 first asks for DEVX, in several ways, which the emulated card does not have.
        result.ok()?;
        // ferroce first makes an hns context that asks for nothing, to learn whose kernel driver this is.
        if family == Family::Hns && bundle.get::<u64>(UVERBS_ATTR_UHW_IN) == 0 {
            return None;
        }
    }
    let ((pointers, descriptors), mut arguments) = (special_attributes(bundle), Vec::new());
    for (id, value) in &bundle.attributes {
        let text = match value {
            Value::Input(_) if pointers.contains(id) => "pointer".into(),
            Value::Input(_) if by_number && *id == UVERBS_ATTR_WRITE_CMD && form.name == "modify_qp" => {
                continue;
            }
            Value::Input(bytes) if by_number && *id == UVERBS_ATTR_CORE_IN => {
                normalised(bytes, &form.core, handles)
            }
            Value::Input(bytes) if *id == UVERBS_ATTR_UHW_IN => normalised(bytes, &form.driver, handles),
            Value::Input(_) if *id == mlx5::MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX && form.name == "create_cq" => {
                continue;
            }
            Value::Input(bytes) => normalised(bytes, &[], handles),
            Value::Object(_) if descriptors.contains(id) => "descriptor".into(),
            Value::Object(handle) => format!("object {}", handles.name(*handle as u32)),
            Value::Created(Some(handle)) => {
                handles.add(*handle as u32);
                continue;
            }
            Value::Output { written: Some(bytes), .. } if *id == UVERBS_ATTR_CORE_OUT => {
                form.creates.and_then(|offset| word(bytes, offset)).inspect(|&handle| handles.add(handle));
                continue;
            }
            // On Linux 5.10 ferroce sends the plain command, which has no answer, and stock the extended one.
            Value::Output { .. } if family == Family::Hns && form.name == "modify_qp" => continue,
            // A driver turns features on by the room that it has for its answer, as hns does doorbell records.
            Value::Output { capacity, .. } if *id == UVERBS_ATTR_UHW_OUT => format!("room for {capacity}"),
            Value::Created(None) | Value::Output { .. } => continue,
        };
        arguments.extend((!text.is_empty()).then(|| format!("{id:#x}={text}")));
    }
    arguments.sort();
    if !by_number {
        arguments.insert(0, format!("(method {} of object {})", bundle.method, bundle.object));
    }
    let name = form.name;
    cover(&format!("command {name}"));
    let result = result.map_or_else(|error| error.to_string(), |()| "done".into());
    Some(format!("command {name} {}: {result}", arguments.join(" ")))
}
