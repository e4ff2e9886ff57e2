//! Weights that do not fit on the device. They stay in host memory, and are copied in shortly before each use.
//!
//! Any projection's weight can be streamed, and no network knows which are. A dry run gives the [`Order`] of their uses,
//! from which the streamed ones are chosen. The arithmetic is the same either way, and so is every pixel.

mod host;
mod order;
mod ring;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use omni_backend::{Backend, Weight, WeightBuffer};
use omni_core::{GIB, Streamed};

pub(crate) use self::order::{Order, UseLog};
use self::ring::Ring;
use crate::Result;
use crate::weights::{Listed, Placed, Streamable};

/// Hands out the streamed weights of one rank, and keeps the copies ahead of their use.
pub(crate) struct Streamer<T> {
    buffer: Box<dyn WeightBuffer<T>>,
    ring: RefCell<Ring>,
    /// The weights of each group.
    groups: Vec<Vec<Member>>,
    /// By a weight's id.
    members: HashMap<usize, Member>,
    /// See [`Order::start_of_pass`].
    start_of_pass: usize,
}

/// A streamed weight.
#[derive(Clone, Copy)]
struct Member {
    /// Its place in the list that the buffer was made for.
    index: usize,
    group: usize,
    /// Its bytes from the group's start.
    offset: usize,
}

impl<T: 'static> Streamer<T> {
    /// Puts those of `listed` that are in `order` into the host's `file`. `order` must not be empty.
    pub fn new<'a, B: Backend<Tensor = T>>(
        backend: &B,
        order: &Order,
        listed: impl Iterator<Item = &'a Listed<'a>>,
        file: &Path,
        progress: &(dyn Fn(usize) + Sync),
    ) -> Result<Rc<Self>> {
        let by_id: HashMap<usize, (&Weight<'_>, Streamable)> =
            listed.filter_map(|listed| listed.streamable.map(|own| (own.id, (&listed.weight, own)))).collect();
        let (mut weights, mut members, mut groups) = (Vec::new(), HashMap::new(), Vec::new());
        for (group, own) in order.groups().enumerate() {
            let add = |&(id, offset): &(usize, usize)| {
                let member = Member { index: weights.len(), group, offset };
                weights.push(by_id[&id]);
                members.insert(id, member);
                member
            };
            groups.push(own.weights.iter().map(add).collect());
        }
        let buffer = backend.weight_buffer(host::share::<B>(file, &weights, progress)?, order.buffer_bytes())?;
        tracing::info!("{}", describe(order.streamed(), buffer.bytes_per_second()));
        let (ring, start_of_pass) = (RefCell::new(Ring::new(order)), order.start_of_pass());
        Ok(Rc::new(Self { buffer, ring, groups, members, start_of_pass }))
    }

    /// A handle that fetches `listed` for each use, if it is streamed.
    pub fn placed(self: &Rc<Self>, listed: &Listed<'_>) -> Option<Placed<T>> {
        let (streamer, member) = (self.clone(), *self.members.get(&listed.streamable?.id)?);
        Some(Placed::OnDemand(listed.weight.precision, Box::new(move || streamer.get(member))))
    }

    /// The tensor is good until a weight of another group is asked for.
    fn get(&self, member: Member) -> omni_backend::Result<T> {
        let (offset, copies) = self.ring.borrow_mut().advance(member.group);
        // Only chunks and a step cache should make a pass stray from the dry run's order.
        if member.group > self.start_of_pass && copies.iter().any(|slot| slot.group == member.group) {
            tracing::debug!("a pass waits for a streamed weight that it uses out of turn");
        }
        for slot in copies {
            self.groups[slot.group]
                .iter()
                .try_for_each(|own| self.buffer.fetch(own.index, slot.offset + own.offset))?;
        }
        self.buffer.get(member.index, offset + member.offset)
    }
}

/// How much is streamed, and what that should cost over a link of this speed.
fn describe(streamed: Streamed, bytes_per_second: Option<f64>) -> String {
    let amount = format!("streaming {:.1} GiB of weights from host memory", streamed.total() as f64 / GIB);
    let Some(speed) = bytes_per_second else { return amount };
    let costs = [
        (streamed.per_prompt, "a new prompt takes", "longer"),
        (streamed.per_schedule, "a new size or number of steps takes", "longer"),
        (streamed.per_pass, "a step takes", "at the least"),
    ];
    let costs = costs.iter().filter(|(bytes, ..)| *bytes > 0);
    let costs: Vec<_> =
        costs.map(|(bytes, what, how)| format!("{what} {:.2} s {how}", *bytes as f64 / speed)).collect();
    format!("{amount} at {:.0} GB/s; predicted: {}", speed / omni_core::GB, costs.join(", "))
}

#[cfg(test)]
mod tests;
