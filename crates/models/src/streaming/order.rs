//! The order in which a model uses its weights, and the choice of those that are not resident.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use omni_backend::BUFFER_ALIGNMENT;
use omni_core::Streamed;

/// The buffer holds this many of the largest group, so that one arrives while another is read.
const BUFFERED_GROUPS: usize = 2;
/// The same for the groups of a pass. With more, the link stays busy through attention, which reads no weights.
const BUFFERED_PASS_GROUPS: usize = 4;

/// Notes each use of a weight during a dry run. Clones share their notes.
#[derive(Clone, Default)]
pub(crate) struct UseLog(Rc<RefCell<Notes>>);

#[derive(Default)]
struct Notes {
    /// The size of each weight, by its id.
    bytes: Vec<usize>,
    uses: Vec<usize>,
}

impl UseLog {
    /// Returns the id of a weight whose values take so many `bytes`.
    pub fn add(&self, bytes: usize) -> usize {
        let sizes = &mut self.0.borrow_mut().bytes;
        sizes.push(bytes.next_multiple_of(BUFFER_ALIGNMENT));
        sizes.len() - 1
    }

    pub fn note_use(&self, id: usize) {
        self.0.borrow_mut().uses.push(id);
    }

    /// The weights that were used since the last call, in order.
    pub fn take_groups(&self) -> Vec<Group> {
        let Notes { bytes, uses } = &mut *self.0.borrow_mut();
        let last_use: HashMap<usize, usize> = uses.iter().enumerate().map(|(time, &id)| (id, time)).collect();
        let (mut groups, mut group, mut busy_until) = (Vec::new(), Group::default(), 0);
        for (time, id) in uses.drain(..).enumerate() {
            if group.weights.iter().all(|&(other, _)| other != id) {
                group.weights.push((id, group.bytes));
                group.bytes += bytes[id];
            }
            busy_until = busy_until.max(last_use[&id]);
            if time == busy_until {
                groups.push(std::mem::take(&mut group));
            }
        }
        groups
    }
}

/// Weights that must be on the device together, because their uses interleave. Uses in the order A, B, A make one group,
/// and A, A, B two.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Group {
    /// Each weight's id, and its offset from the group's start.
    pub weights: Vec<(usize, usize)>,
    pub bytes: usize,
}

/// Groups of weights, in the order in which each stage of a job uses them. The VAE is small, and always resident.
#[derive(Clone, Debug, Default)]
pub(crate) struct Order {
    pub modulation: Vec<Group>,
    pub prompt: Vec<Group>,
    pub pass: Vec<Group>,
}

impl Order {
    /// The stages, from the one that runs least often.
    fn stages(&self) -> [&Vec<Group>; 3] {
        [&self.modulation, &self.prompt, &self.pass]
    }

    /// All groups, stage by stage. A group is known by its place here.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.stages().into_iter().flatten()
    }

    /// The place of a pass's first group among the [groups](Self::groups).
    pub fn start_of_pass(&self) -> usize {
        self.modulation.len() + self.prompt.len()
    }

    /// For each group, the one that is likeliest to be used next. Every stage leads on to a pass.
    pub fn successors(&self) -> Vec<usize> {
        let [modulation, prompt, pass] = self.stages().map(Vec::len);
        let after_stage = match (prompt, pass) {
            (_, 1..) => self.start_of_pass(),
            (1.., 0) => modulation,
            (0, 0) => 0,
        };
        let stage_ends = [modulation, self.start_of_pass(), self.start_of_pass() + pass];
        (1..=stage_ends[2]).map(|next| if stage_ends.contains(&next) { after_stage } else { next }).collect()
    }

    pub fn streamed(&self) -> Streamed {
        let [per_schedule, per_prompt, per_pass] = self.stages().map(|groups| total(groups) as u64);
        Streamed { per_schedule, per_prompt, per_pass }
    }

    /// The size of the buffer that these groups are streamed through.
    pub fn buffer_bytes(&self) -> usize {
        let [modulation, prompt, pass] =
            self.stages().map(|groups| groups.iter().map(|own| own.bytes).max().unwrap_or(0));
        (BUFFERED_GROUPS * modulation.max(prompt)).max(BUFFERED_PASS_GROUPS * pass)
    }

    /// The device memory that streaming these groups saves.
    pub fn saved_bytes(&self) -> u64 {
        self.streamed().total().saturating_sub(self.buffer_bytes() as u64)
    }

    /// The groups to stream in order to save `bytes`, or as much as can be saved if that is less.
    ///
    /// The stage that runs least often gives up its weights first. Of the last stage that has to, the streamed groups are
    /// spread evenly, so that each one's copy overlaps the arithmetic of the resident groups before it.
    pub fn choose(&self, bytes: u64) -> Self {
        let (mut chosen, mut best) = (Self::default(), Self::default());
        let stages: [fn(&mut Self) -> &mut Vec<Group>; 3] =
            [|order| &mut order.modulation, |order| &mut order.prompt, |order| &mut order.pass];
        for (stage, groups) in stages.into_iter().zip(self.stages()) {
            if best.saved_bytes() >= bytes {
                break;
            }
            stage(&mut chosen).clone_from(groups);
            let surplus = chosen.saved_bytes().saturating_sub(bytes) as usize;
            *stage(&mut chosen) = spread(groups, total(groups).saturating_sub(surplus));
            if chosen.saved_bytes() > best.saved_bytes() {
                best = chosen.clone();
            }
        }
        best
    }
}

fn total(groups: &[Group]) -> usize {
    groups.iter().map(|group| group.bytes).sum()
}

/// Groups of at least `bytes` in all, chosen so that every stretch of `groups` gives about the same share.
fn spread(groups: &[Group], bytes: usize) -> Vec<Group> {
    let (all, mut seen, mut taken) = (total(groups) as u128, 0, 0);
    let is_due = |group: &&Group| {
        seen += group.bytes as u128;
        let due = taken * all < bytes as u128 * seen;
        taken += u128::from(due) * group.bytes as u128;
        due
    };
    groups.iter().filter(is_due).cloned().collect()
}
