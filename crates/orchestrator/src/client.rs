//! The sending end of a ticket: a job's events, and its timings so far.
//!
//! A job may run more than once, but its events read as if it ran once. Sending the outcome consumes the `Client`, so
//! there is no second outcome.

use std::time::Duration;

use omni_core::Image;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::{Error, Event, Finished, Seconds, Timings, duration};

/// The steps after which a job is previewed: evenly spread, at most one a step, and never the last.
#[derive(Clone, Copy, Debug)]
pub struct Previews {
    steps: u32,
    count: u32,
}

impl Previews {
    pub fn new(steps: u32, wanted: u32) -> Self {
        Self { steps, count: wanted.min(steps.saturating_sub(1)) }
    }

    /// The index of the preview that follows step number `done`, if one does.
    pub fn after(self, done: u32) -> Option<u32> {
        (done > 0 && self.made_by(done) > self.made_by(done - 1)).then(|| self.made_by(done - 1))
    }

    /// How many previews follow the steps after number `done`.
    pub fn left_after(self, done: u32) -> u32 {
        self.count - self.made_by(done)
    }

    fn made_by(self, done: u32) -> u32 {
        (u64::from(done) * (u64::from(self.count) + 1) / u64::from(self.steps)).min(self.count.into()) as u32
    }
}

pub struct Client {
    events: UnboundedSender<Event>,
    submitted: Seconds,
    previews: Previews,
    steps_reported: u32,
    previews_reported: u32,
    run: Run,
}

/// The job's latest run. The time of earlier runs counts as time in the queue.
#[derive(Default)]
struct Run {
    prompt_truncated: bool,
    steps: u32,
    computed_steps: u32,
    encode: Duration,
    denoise: Duration,
    previews: Duration,
}

impl Client {
    pub fn new(previews: Previews, now: Seconds) -> (Self, UnboundedReceiver<Event>) {
        let (events, receiver) = unbounded_channel();
        (
            Self { events, submitted: now, previews, steps_reported: 0, previews_reported: 0, run: Run::default() },
            receiver,
        )
    }

    pub fn submitted(&self) -> Seconds {
        self.submitted
    }

    /// The steps of its latest run at which every block ran.
    pub fn computed_steps(&self) -> u32 {
        self.run.computed_steps
    }

    /// Begins a run.
    pub fn encoded(&mut self, prompt_truncated: bool, took: Duration) {
        self.run = Run { prompt_truncated, encode: took, ..Run::default() };
    }

    pub fn stepped(&mut self, ran_every_block: bool, took: Duration) {
        self.run.steps += 1;
        self.run.computed_steps += u32::from(ran_every_block);
        self.run.denoise += took;
        if self.run.steps > self.steps_reported {
            self.steps_reported = self.run.steps;
            self.send(Event::Stepped { done: self.steps_reported, of: self.previews.steps });
        }
    }

    pub fn previewed(&mut self, image: Image, took: Duration) {
        self.run.previews += took;
        if let Some(index) = self.previews.after(self.run.steps).filter(|&index| index >= self.previews_reported) {
            self.previews_reported = index + 1;
            self.send(Event::Preview { index, image });
        }
    }

    pub fn finish(self, image: Image, decode: Duration, now: Seconds) {
        let Run { prompt_truncated, computed_steps, encode, denoise, previews, .. } = self.run;
        let decode = previews + decode;
        let queue = duration(now - self.submitted).saturating_sub(encode + denoise + decode);
        let timings = Timings { queue, encode, denoise, decode };
        self.send(Event::Done(Ok(Finished { image, prompt_truncated, computed_steps, timings })));
    }

    pub fn fail(self, error: Error) {
        self.send(Event::Done(Err(error)));
    }

    fn send(&self, event: Event) {
        // This cannot fail, since a ticket cancels its job before it drops the receiver.
        self.events.send(event).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn previews_are_even_and_never_on_the_last_step() {
        let due = |steps, wanted| -> Vec<_> {
            (0..=steps).filter_map(|done| Some((done, Previews::new(steps, wanted).after(done)?))).collect()
        };
        assert_eq!(due(8, 3), [(2, 0), (4, 1), (6, 2)]);
        assert_eq!(due(9, 1), [(5, 0)]);
        assert_eq!(due(3, u32::MAX), [(1, 0), (2, 1)]);
        assert_eq!(due(1, 3), []);
        assert_eq!(due(9, 0), []);
    }
}
