//! Whatever a command holds, the emulated kernel answers it, and frees everything when the file is closed.
//!
//! The commands are those of a real session with bytes changed, so that they get past the first checks.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::mpsc;

use ferroce_emulator::linux::descriptors;
use ferroce_emulator::linux::events::EventFile;
use ferroce_emulator::linux::uverbs::{Bundle, Value};
use ferroce_kernel_abi::uverbs::*;
use zerocopy::IntoBytes;

use super::{Step, Tally, session};
use crate::machine::memory;
use crate::{KERNEL, Rig, SPY, hold};

/// Where the arena has a command, its answers, and its rings.
const COMMAND: u64 = 0;
const ANSWERS: u64 = 1 << 17;
const RINGS: u64 = 1 << 18;
const RING_BYTES: u64 = 1 << 16;
const ARENA_BYTES: usize = 1 << 23;
/// Nothing is mapped this far behind the arena, so a ring that is made longer reaches nothing else.
const RESERVED_BYTES: usize = 1 << 36;

/// The commands of a session, and the only memory that they may name.
pub struct Script {
    commands: Vec<Bundle>,
    device: String,
    driver_id: u32,
    arena: u64,
}

/// Whether a word is the address of something in this process.
fn is_address(word: u64) -> bool {
    (1 << 16..1 << 56).contains(&word) && memory().read(word, &mut [0]).is_ok()
}

fn map_arena() -> u64 {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping, of which the start is then opened.
    unsafe {
        let arena = libc::mmap(std::ptr::null_mut(), RESERVED_BYTES, libc::PROT_NONE, flags, -1, 0);
        assert_eq!(libc::mprotect(arena, ARENA_BYTES, libc::PROT_READ | libc::PROT_WRITE), 0);
        arena as u64
    }
}

/// Closes the event files that commands have made.
fn close_event_files(but: &[i32]) {
    for file in event_files().into_iter().filter(|file| !but.contains(file)) {
        // SAFETY: nothing else knows this descriptor.
        unsafe { libc::close(file) };
    }
}

fn event_files() -> Vec<i32> {
    (0..256).filter(|&file| descriptors::get_as::<EventFile>(file).is_some()).collect()
}

/// The fabric's objects, and the memory that is pinned.
fn holdings() -> [usize; 7] {
    let pinned = KERNEL.pinned_bytes().unwrap() as usize;
    let machine = KERNEL.lock().unwrap();
    let fabric = machine.fabric();
    let (pds, keys, domains) = (&fabric.pds, &fabric.keys, &fabric.xrc_domains);
    let (qps, cqs, srqs) = (&fabric.qps, &fabric.cqs, &fabric.srqs);
    [
        pds.iter().count(),
        keys.iter().count(),
        domains.iter().count(),
        qps.iter().count(),
        cqs.iter().count(),
        srqs.iter().count(),
        pinned,
    ]
}

impl Script {
    pub fn record(rig: &Rig) -> Self {
        let (arena, (keep, kept)) = (map_arena(), mpsc::channel());
        *hold(&SPY.answers) = Some(Box::new(move |bundle| keep.send(bundle.clone()).unwrap()));
        session::run(rig).unwrap();
        *hold(&SPY.answers) = None;
        let (mut commands, mut rings) = (Vec::from_iter(kept), arena + RINGS);
        for bundle in &mut commands {
            let events = [
                (UVERBS_OBJECT_CQ, UVERBS_ATTR_CREATE_CQ_EVENT_FD),
                (UVERBS_OBJECT_QP, UVERBS_ATTR_CREATE_QP_EVENT_FD),
                (UVERBS_OBJECT_SRQ, UVERBS_ATTR_CREATE_SRQ_EVENT_FD),
            ];
            bundle.attributes.retain(|&(id, _)| !events.contains(&(bundle.object, id)));
            for (_, value) in &mut bundle.attributes {
                let Value::Input(bytes) = value else { continue };
                for word in bytes.as_chunks_mut::<8>().0 {
                    // The rings are unmapped by now, and a small number may be an address of a sanitizer's.
                    let address = u64::from_ne_bytes(*word);
                    if address >> 44 == arena >> 44 || address >> 44 != 0 && is_address(address) {
                        *word = (rings + address % 4096).to_ne_bytes();
                        rings += RING_BYTES;
                    }
                }
            }
        }
        let machine = KERNEL.lock().unwrap();
        let index = machine.fabric().device_named(rig.card.model).unwrap();
        let driver_id = machine.fabric().device(index).model().identity().driver_id;
        Self { commands, device: format!("/dev/infiniband/uverbs{index}"), driver_id, arena }
    }

    /// A command as the `ioctl` takes it, with its inputs behind it.
    fn as_method(&self, bundle: &Bundle) -> Vec<u8> {
        let count = bundle.attributes.len();
        let length = size_of::<ib_uverbs_ioctl_hdr>() + count * size_of::<ib_uverbs_attr>();
        let header = ib_uverbs_ioctl_hdr {
            length: length as u16,
            object_id: bundle.object as u16,
            method_id: bundle.method as u16,
            num_attrs: count as u16,
            driver_id: self.driver_id,
            ..Default::default()
        };
        let (mut image, mut inputs) = (header.as_bytes().to_vec(), Vec::new());
        for (id, value) in &bundle.attributes {
            let (len, data) = match value {
                Value::Input(bytes) if bytes.len() <= 8 => (bytes.len(), bundle.get(*id)),
                Value::Input(bytes) => {
                    let place = self.arena + COMMAND + (length + inputs.len()) as u64;
                    inputs.extend(bytes);
                    inputs.resize(inputs.len().next_multiple_of(8), 0);
                    (bytes.len(), place)
                }
                Value::Output { capacity, .. } => (*capacity, self.arena + ANSWERS),
                Value::Object(handle) => (0, *handle as u64),
                Value::Created(_) => (0, 0),
            };
            let (attr_id, flags) = (*id as u16, UVERBS_ATTR_F_MANDATORY as u16);
            image.extend(
                ib_uverbs_attr { attr_id, len: len as u16, flags, data, ..Default::default() }.as_bytes(),
            );
        }
        [image, inputs].concat()
    }

    /// A command as `write` takes it, if it has that form.
    fn as_write(&self, bundle: &Bundle) -> Option<Vec<u8>> {
        ((bundle.object, bundle.method) == (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE))
            .then_some(())?;
        let command = bundle.get::<u64>(UVERBS_ATTR_WRITE_CMD) as u32;
        let inputs = [UVERBS_ATTR_CORE_IN, UVERBS_ATTR_UHW_IN].map(|id| bundle.bytes(id));
        let outputs = [UVERBS_ATTR_CORE_OUT, UVERBS_ATTR_UHW_OUT].map(|id| bundle.capacity(id) as u16);
        let (mut body, response) =
            (inputs.concat(), if outputs == [0; 2] { 0 } else { self.arena + ANSWERS });
        if command & IB_USER_VERBS_CMD_FLAG_EXTENDED == 0 {
            if outputs[0] != 0 {
                body[..8].copy_from_slice(response.as_bytes());
            }
            let (in_words, out_words) = (2 + body.len() as u16 / 4, (outputs[0] + outputs[1]) / 4);
            return Some([ib_uverbs_cmd_hdr { command, in_words, out_words }.as_bytes(), &body].concat());
        }
        let [in_words, provider_in_words] = inputs.map(|bytes| bytes.len() as u16 / 8);
        let [out_words, provider_out_words] = outputs.map(|bytes| bytes / 8);
        let more =
            ib_uverbs_ex_cmd_hdr { response, provider_in_words, provider_out_words, cmd_hdr_reserved: 0 };
        Some([ib_uverbs_cmd_hdr { command, in_words, out_words }.as_bytes(), more.as_bytes(), &body].concat())
    }

    /// Changes a byte, unless that would name memory outside the arena: the kernel would rightly write there.
    fn change(&self, image: &mut [u8], place: usize, byte: u8) {
        let place = place % image.len();
        let former = std::mem::replace(&mut image[place], byte);
        let word = image.as_chunks::<8>().0.get(place / 8).map_or(0, |&word| u64::from_ne_bytes(word));
        if word.wrapping_sub(self.arena) >= ARENA_BYTES as u64 && is_address(word) {
            image[place] = former;
        }
    }

    fn send(&self, file: &File, bundle: &Bundle, by_write: bool, steps: &[Step]) -> bool {
        let written = self.as_write(bundle).filter(|_| by_write);
        let (by_write, mut image) = (written.is_some(), written.unwrap_or_else(|| self.as_method(bundle)));
        for &[_, place, how, byte] in steps {
            self.change(&mut image, usize::from(place) | usize::from(how & 1) << 8, byte);
        }
        let (file, command) = (file.as_raw_fd(), (self.arena + COMMAND) as *mut libc::c_void);
        // SAFETY: the arena has room for any command, and is all that a command can name.
        unsafe {
            command.copy_from(image.as_ptr().cast(), image.len());
            match by_write {
                true => libc::write(file, command, image.len()) >= 0,
                false => libc::ioctl(file, RDMA_VERBS_IOCTL.into(), command) == 0,
            }
        }
    }

    /// A step names a command, a place in it and its new byte. It may also have another command go first.
    pub fn run(&self, options: u8, steps: &[Step]) -> Tally {
        let (before, others, mut tally) = (holdings(), event_files(), Tally::default());
        let file = File::options().read(true).write(true).open(&self.device).unwrap();
        let (count, by_write) = (self.commands.len(), options & 1 != 0);
        // Commands behind the last change would mostly repeat what other inputs have tried.
        let last = steps.iter().map(|step| usize::from(step[0]) % count).max().unwrap_or(count);
        for (index, bundle) in self.commands.iter().enumerate().take(last + 1 + usize::from(options >> 3)) {
            let own = steps.iter().filter(|step| usize::from(step[0]) % count == index);
            let (inserted, changes): (Vec<Step>, _) = own.partition(|step| step[2] >= 0xe0);
            for step in inserted {
                self.send(&file, &self.commands[usize::from(step[1]) % count], by_write, &[]);
            }
            let accepted = self.send(&file, bundle, by_write, &changes);
            assert!(accepted || !steps.is_empty(), "the session's own command is refused: {bundle:?}");
            if !changes.is_empty() {
                tally.count(accepted);
            }
        }
        drop(file);
        close_event_files(&others);
        assert_eq!(holdings(), before, "the closed file has left something behind");
        tally
    }
}
