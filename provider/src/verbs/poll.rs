//! `ibv_poll_cq`.

use ferroce_verbs_abi::ibv_wc;

use super::Cq;
use super::cq::Poller;
use crate::hw::{Guard, Held, align_function, prefetch, rarely, settled};
use crate::nic::{CompletionQueue, CqeOf as Cqe, Decoded, Nic, Subject};
use crate::queue::Plain;
use crate::{Error, explain};

/// What all stock providers return for a CQE that they cannot place, through both APIs.
const UNKNOWN_CQE: Error = Error(-2);

pub(super) const SENT: u8 = Plain::Sent as u8;
pub(super) const RECEIVED: u8 = Plain::Received as u8;
pub(super) const ANY: u8 = Plain::Any as u8;

/// How many completions programs tend to take at a time.
pub(super) const USUAL_BATCH: usize = 16;

impl<N: Nic> Poller<N> {
    /// Passes the next CQE. Told which that is, the queue need not load it.
    #[inline(always)]
    pub(super) fn pass(&mut self, cqe: Cqe<N>) {
        self.queue.skip_to(cqe, 0);
        self.queue.advance();
    }

    /// Starts to fetch what the `count` CQEs from `first` on lead to. All the misses of one step overlap, whereas a decoder
    /// would wait for three in a row, again and again.
    pub(super) fn prefetch(&self, first: Cqe<N>, count: usize) {
        let (qps, behind) =
            (&self.sources.qps, self.queue.follower(Plain::Any, first, count.min(4 * USUAL_BATCH)));
        let cqes = || std::iter::successors(Some(first), |&cqe| behind(cqe)).map(N::CompletionQueue::subject);
        cqes().for_each(|(number, _)| qps.prefetch_place(number));
        cqes().for_each(|(number, _)| qps.prefetch_queue(number));
        for (number, request) in cqes() {
            match (qps.get(number), request) {
                (Some(qp), Subject::Send(place)) => prefetch(qp.send.entries.at(place)),
                (Some(qp), Subject::Receive) => prefetch(qp.receive.entries.at(qp.receive.retired())),
                (None, _) => {}
            }
        }
    }
}

impl<N: Nic> Cq<N> {
    /// `ibv_poll_cq`: how many of `completions` were filled, or a negative number.
    ///
    /// # Safety
    /// There must be room for one. To be `TUNED`, the CPU must run tuned code.
    #[inline(always)]
    pub unsafe fn poll<const TUNED: bool>(&self, completions: &mut [ibv_wc]) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            if TUNED {
                return match self.polling.poller.lock_if_owner() {
                    Some(poller) => self.poll_locked(completions, poller),
                    None => self.poll_without_bias(completions),
                };
            }
            let poller = self.polling.poller.lock();
            if poller.queue.peek().is_some() { self.poll_rest(completions, poller.keep().1, 0) } else { 0 }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn poll_without_bias(&self, completions: &mut [ibv_wc]) -> i32 {
        let poller = self.polling.poller.lock();
        let Some((cqe, marks)) = poller.queue.peek_marked() else { return 0 };
        if completions.len() > 1 && poller.sources.qps.is_crowded() {
            poller.prefetch(cqe, completions.len());
        }
        // SAFETY: the caller has checked the room and the CPU.
        unsafe { self.poll_by_kind(completions, poller.keep().1, cqe, marks) }
    }

    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn poll_locked(&self, completions: &mut [ibv_wc], poller: Guard<'_, Poller<N>>) -> i32 {
        let Some((cqe, marks)) = poller.queue.peek_marked() else {
            rarely();
            return 0;
        };
        let ((poller, held), is) = (poller.keep(), |kind| N::CompletionQueue::is(kind, marks));
        // SAFETY: the lock is kept.
        unsafe {
            let [completion] = completions else {
                rarely();
                if poller.sources.qps.is_crowded() {
                    return self.poll_crowd(completions, held, cqe, marks);
                }
                return self.poll_by_kind(completions, held, cqe, marks);
            };
            if is(Plain::Sent) {
                return self.poll_as::<SENT>(completion, cqe, held);
            }
            rarely();
            if is(Plain::Received) {
                self.poll_one::<RECEIVED>(completion, cqe, held)
            } else {
                self.poll_one::<ANY>(completion, cqe, held)
            }
        }
    }

    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn poll_by_kind(&self, completions: &mut [ibv_wc], held: Held, cqe: Cqe<N>, marks: u32) -> i32 {
        // SAFETY: the caller keeps the lock, and has checked the CPU.
        unsafe {
            if N::CompletionQueue::is(Plain::Sent, marks) {
                self.poll_plain::<SENT>(completions, held, 0, cqe)
            } else if N::CompletionQueue::is(Plain::Received, marks) {
                self.poll_plain::<RECEIVED>(completions, held, 0, cqe)
            } else {
                self.poll_plain::<ANY>(completions, held, 0, cqe)
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn poll_crowd(&self, completions: &mut [ibv_wc], held: Held, cqe: Cqe<N>, marks: u32) -> i32 {
        // SAFETY: the caller keeps the lock, and has checked the CPU.
        unsafe {
            self.polling.poller.kept().prefetch(cqe, completions.len());
            self.poll_by_kind(completions, held, cqe, marks)
        }
    }

    /// Does what [`Self::poll_plain`] does, without the state of a loop.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn poll_one<const KIND: u8>(&self, completion: &mut ibv_wc, cqe: Cqe<N>, held: Held) -> i32 {
        align_function();
        // SAFETY: the caller keeps the lock.
        unsafe { self.poll_as::<KIND>(completion, cqe, held) }
    }

    #[inline(always)]
    unsafe fn poll_as<const KIND: u8>(&self, completion: &mut ibv_wc, cqe: Cqe<N>, held: Held) -> i32 {
        // SAFETY: the caller keeps the lock, and passes it on.
        unsafe {
            let poller = self.polling.poller.kept();
            if !poller.queue.decode_plain(Plain::numbered(KIND), cqe, &poller.sources, completion) {
                rarely();
                return match KIND {
                    ANY => self.poll_rest(std::slice::from_mut(completion), held, 0),
                    _ => self.poll_one::<ANY>(completion, cqe, held),
                };
            }
            poller.pass(cqe);
            poller.queue.release();
            self.polling.poller.unlocker(held)();
        }
        1
    }

    /// Fills the completions behind the first `filled`, at least one, from the next CQE on, which is of this `KIND`. It takes
    /// such of those as need no call, and hands over at anything else.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    unsafe fn poll_plain<const KIND: u8>(
        &self,
        completions: &mut [ibv_wc],
        held: Held,
        filled: usize,
        mut cqe: Cqe<N>,
    ) -> i32 {
        align_function();
        // SAFETY: the caller keeps the lock, and passes it on. The follower gives no more CQEs than there is room for.
        unsafe {
            let (Poller { queue, sources, .. }, kind) = (self.polling.poller.kept(), Plain::numbered(KIND));
            if KIND == ANY {
                // A hand-over has not looked for it.
                let Some(next) = queue.peek() else { return self.poll_rest(completions, held, filled) };
                cqe = next;
            }
            let (mut count, mut completion) = (filled, completions.as_mut_ptr().add(filled));
            let behind = queue.follower(kind, cqe, completions.len() - filled);
            loop {
                if !queue.decode_plain(kind, cqe, sources, &mut *completion) {
                    rarely();
                    drop(behind);
                    queue.skip_to(cqe, (count - filled) as u32);
                    break;
                }
                count += 1;
                if let Some(next) = behind(cqe) {
                    (cqe, completion) = (next, settled(completion.add(1)).cast_mut());
                    continue;
                }
                drop(behind);
                queue.skip_to(cqe, (count - filled - 1) as u32);
                queue.advance();
                if count != completions.len() && queue.has_more() {
                    break;
                }
                self.polling.poller.resume(held).queue.release();
                return count as i32;
            }
            match KIND {
                ANY => self.poll_rest(completions, held, count),
                _ => self.poll_plain::<ANY>(completions, held, count, cqe),
            }
        }
    }

    /// Fills the completions behind the first `count`, and unlocks.
    #[inline(never)]
    unsafe fn poll_rest(&self, completions: &mut [ibv_wc], held: Held, mut count: usize) -> i32 {
        // SAFETY: the caller keeps the lock.
        let Poller { queue, sources, .. } = &mut *unsafe { self.polling.poller.resume(held) };
        while let Some(completion) = completions.get_mut(count)
            && let Some(cqe) = queue.peek()
        {
            match queue.decode(cqe, sources, completion) {
                Decoded::Success => count += 1,
                Decoded::Failure => {
                    explain::completion::failed(self.context.device, queue, cqe, sources, completion);
                    count += 1;
                }
                Decoded::Internal => {}
                // The completions before it must not be lost, so the next call reports it.
                Decoded::Unknown if count != 0 => break,
                Decoded::Unknown => return self.pass_unknown(queue).0,
            }
            queue.advance();
        }
        queue.release();
        count as i32
    }

    #[cold]
    #[inline(never)]
    pub(super) fn pass_unknown(&self, queue: &mut N::CompletionQueue) -> Error {
        explain::completion::unknown(self.context.device);
        queue.advance();
        queue.release();
        UNKNOWN_CQE
    }
}
