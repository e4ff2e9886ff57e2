//! What one sequence remembers from step to step in order to skip blocks, and how each [`CacheRule`] decides.
//!
//! Every rule has a *span* of blocks, and a *signal* that is known before the span. If the signal has changed little, the
//! span is skipped, and what it would have added to the tokens is predicted from the steps at which it was computed.

use std::ops::Range;

use omni_backend::{Backend, Tensor};
use omni_core::CacheRule;

use crate::family::Denoiser;
use crate::{Error, Result};

/// Cache-DiT's TaylorSeer takes no differences before this step, counting from 0.
const FIRST_DIFFERENCED_STEP: usize = 3;

/// The default of [`TeaCache::coefficients`](omni_core::TeaCache::coefficients), by a [family's name](crate::family::FamilySpec::name).
fn usual_coefficients(family: &str) -> [f64; 5] {
    if family.starts_with("FLUX") {
        // Fitted to FLUX.1's published weights. vLLM-Omni uses them for klein too.
        [498.651_651, -283.781_631, 55.855_438_2, -3.820_214_01, 0.264_230_861]
    } else {
        // Fitted to Qwen-Image's. vLLM-Omni uses them for Z-Image too.
        [-450.0, 280.0, -45.0, 3.2, -0.02]
    }
}

/// A matrix for this rank's image tokens of one sequence, and then perhaps one for its text tokens.
pub(super) type Segments<T> = Vec<T>;

pub(super) struct StepCache<T> {
    rule: CacheRule,
    /// The blocks that may be skipped. There is at least one.
    pub span: Range<usize>,
    /// The steps that the sequence has finished.
    steps: usize,
    skipped_steps: usize,
    /// How many of the latest steps were skipped.
    in_a_row: usize,
    /// TeaCache's running sum.
    drift: f64,
    /// TeaCache's polynomial, unless the rule has one.
    usual_coefficients: [f64; 5],
    /// What the next step's signal is compared with.
    signal: Option<Segments<T>>,
    /// What the span added at the last computed step, and then its derivatives by the step.
    derivatives: Vec<Scaled<T>>,
}

/// `factor * values`, which saves a pass over memory for the product.
struct Scaled<T> {
    factor: f32,
    values: Segments<T>,
}

impl<T: Tensor> StepCache<T> {
    pub fn new<B: Backend>(rule: CacheRule, family: &str, denoiser: &dyn Denoiser<B>) -> Result<Self> {
        let ((first, last), main_blocks) = (rule.blocks_always_run(), denoiser.main_blocks());
        let span = main_blocks.start + first..main_blocks.end.saturating_sub(last);
        if span.is_empty() {
            return Err(Error::InvalidJob("the job's `cache_config` leaves no block to skip".into()));
        }
        let (signal, derivatives, usual_coefficients) = (None, Vec::new(), usual_coefficients(family));
        Ok(Self {
            rule,
            span,
            steps: 0,
            skipped_steps: 0,
            in_a_row: 0,
            drift: 0.0,
            usual_coefficients,
            signal,
            derivatives,
        })
    }

    /// Whether the signal is the first main block's input. Otherwise it is what the main blocks before the span add.
    pub fn watches_input(&self) -> bool {
        matches!(self.rule, CacheRule::TeaCache(_))
    }

    pub fn skipped_last_step(&self) -> bool {
        self.in_a_row > 0
    }

    /// The signal to compare this step's with, unless the step must be computed anyway.
    pub fn earlier_signal(&self) -> Option<&Segments<T>> {
        let may_skip = match self.rule {
            CacheRule::TeaCache(_) => true,
            CacheRule::CacheDit(rule) => {
                self.steps >= rule.warmup_steps
                    && self.skipped_steps < rule.max_skipped
                    && self.in_a_row < rule.max_in_a_row
            }
        };
        self.signal.as_ref().filter(|_| may_skip)
    }

    /// Whether to skip this step, given its `signal` and that signal's relative `change` from the
    /// [earlier one](Self::earlier_signal).
    pub fn decide(&mut self, signal: Segments<T>, change: Option<f64>) -> bool {
        let skips = change.is_some_and(|change| match self.rule {
            CacheRule::CacheDit(rule) => change < rule.threshold || rule.threshold >= 1.0,
            CacheRule::TeaCache(rule) => {
                let coefficients = rule.coefficients.unwrap_or(self.usual_coefficients);
                self.drift += coefficients.iter().fold(0.0, |sum, coefficient| sum * change + coefficient).abs();
                self.drift < rule.threshold
            }
        });
        // TeaCache compares with the step before, and Cache-DiT with the last computed step.
        if !skips || self.watches_input() {
            self.signal = Some(signal);
        }
        skips
    }

    /// Finishes a skipped step. Returns the `tokens` from before the span, with what it is predicted to add.
    pub fn skip<B: Backend<Tensor = T>>(&mut self, backend: &B, mut tokens: Segments<T>) -> Result<Segments<T>> {
        (self.steps, self.skipped_steps, self.in_a_row) = (self.steps + 1, self.skipped_steps + 1, self.in_a_row + 1);
        let mut weight = 1.0;
        for (order, Scaled { factor, values }) in self.derivatives.iter().enumerate() {
            tokens = add_scaled(backend, &tokens, values, weight * factor)?;
            weight *= self.in_a_row as f32 / (order + 1) as f32;
        }
        Ok(tokens)
    }

    /// Finishes a computed step, at which the span `added` so much to the tokens.
    pub fn record<B: Backend<Tensor = T>>(&mut self, backend: &B, added: Segments<T>) -> Result<()> {
        let order = if self.steps < FIRST_DIFFERENCED_STEP { 0 } else { self.rule.order() };
        let earlier = std::mem::replace(&mut self.derivatives, vec![Scaled { factor: 1.0, values: added }]);
        for (index, old) in earlier.into_iter().take(order).enumerate() {
            let new = &self.derivatives[index];
            let values = add_scaled(backend, &new.values, &old.values, -old.factor / new.factor)?;
            self.derivatives.push(Scaled { factor: new.factor / (self.in_a_row + 1) as f32, values });
        }
        (self.steps, self.in_a_row, self.drift) = (self.steps + 1, 0, 0.0);
        Ok(())
    }
}

/// `x + factor * y` in f32, for the segments that both have.
pub(super) fn add_scaled<B: Backend>(
    backend: &B,
    x: &[B::Tensor],
    y: &[B::Tensor],
    factor: f32,
) -> Result<Segments<B::Tensor>> {
    x.iter().zip(y).map(|(x, y)| Ok(backend.add_scaled(x, y, factor)?)).collect()
}
