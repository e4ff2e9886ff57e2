//! The outcome of each layout, as JSON and as a table.

use std::fmt;

use omni_core::{Device, Job};
use omni_parallel::{Estimate, three_digits};
use serde::Serialize;

use super::plan::Plan;
use super::trial::Drawn;
use crate::cli::HostSpeeds;

#[derive(Serialize)]
pub struct Report {
    model: String,
    device: String,
    size: String,
    steps: u32,
    ranks: usize,
    #[serde(flatten)]
    speeds: HostSpeeds,
    min_psnr: f64,
    /// Whether a signal came before every layout had its row.
    pub interrupted: bool,
    /// One rank comes first.
    layouts: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    layout: String,
    outcome: Outcome,
    seconds: Option<f64>,
    predicted_seconds: f64,
    images_per_minute: Option<f64>,
    predicted_images_per_minute: f64,
    /// Of the picture that is least like one rank's. JSON has null for the infinity of identical pictures.
    psnr: Option<f64>,
    error: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Reference,
    Identical,
    Matches,
    Differs,
    Failed,
}

impl Row {
    /// A row of predictions. Unless it is then [`compared`](Self::compared) or has failed, it is the reference.
    pub fn new(estimate: &Estimate) -> Self {
        Self {
            layout: estimate.config.to_string(),
            outcome: Outcome::Reference,
            seconds: None,
            predicted_seconds: estimate.seconds,
            images_per_minute: None,
            predicted_images_per_minute: 60.0 * estimate.images_per_second,
            psnr: None,
            error: None,
        }
    }

    pub fn measured(self, drawn: &Drawn) -> Self {
        let (seconds, images_per_minute) = (Some(drawn.seconds), Some(drawn.images_per_minute));
        Self { seconds, images_per_minute, ..self }
    }

    pub fn compared(self, psnr: f64, min_psnr: f64) -> Self {
        let outcome = match psnr {
            f64::INFINITY => Outcome::Identical,
            _ if psnr >= min_psnr => Outcome::Matches,
            _ => Outcome::Differs,
        };
        Self { outcome, psnr: Some(psnr), ..self }
    }

    pub fn failed(self, error: &anyhow::Error) -> Self {
        Self { outcome: Outcome::Failed, error: Some(format!("{error:#}")), ..self }
    }

    fn verdict(&self) -> String {
        let psnr = self.psnr.unwrap_or_default();
        match self.outcome {
            Outcome::Reference => "the reference".into(),
            Outcome::Identical => "identical".into(),
            Outcome::Matches => format!("match, {psnr:.1} dB"),
            Outcome::Differs => format!("DIFFER, {psnr:.1} dB"),
            Outcome::Failed => "FAILED".into(),
        }
    }
}

impl Report {
    pub fn new(model: &str, device: Device, job: &Job, plan: &Plan, min_psnr: f64) -> Self {
        let (model, device, size) = (model.into(), device.to_string(), job.size.to_string());
        let speeds = HostSpeeds::of(&plan.hardware);
        Self {
            model,
            device,
            size,
            steps: job.steps,
            ranks: plan.ranks,
            speeds,
            min_psnr,
            interrupted: false,
            layouts: Vec::new(),
        }
    }

    pub fn add(&mut self, row: Row) {
        self.layouts.push(row);
    }

    /// How many layouts failed or drew another picture.
    pub fn faults(&self) -> usize {
        self.layouts.iter().filter(|row| matches!(row.outcome, Outcome::Differs | Outcome::Failed)).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, device, size, steps, ranks, speeds, min_psnr, layouts, .. } = self;
        writeln!(f, "{model} at {size} with {steps} steps, on {ranks} {device} ranks.")?;
        let [speed, latency, rate] = [speeds.link_speed, speeds.link_latency, speeds.matrix_rate].map(three_digits);
        writeln!(f, "Predictions are `plan`'s, for GPUs of {rate} TFLOP/s, linked at {speed} GB/s and {latency} µs.")?;
        writeln!(f, "Pictures match if each has a PSNR of {min_psnr:.1} dB or more against one rank's.\n")?;

        let width = layouts.iter().map(|row| row.layout.len()).fold("Layout".len(), usize::max);
        write!(
            f,
            "{:width$}  Seconds  (predicted)  Speed-up  (predicted)  Images a minute  (predicted)  Pictures",
            "Layout"
        )?;
        let cell = |value: Option<f64>, digits: usize| value.map_or("-".into(), |value| format!("{value:.digits$}"));
        for row in layouts {
            let speed_up = |seconds: fn(&Row) -> Option<f64>| Some(seconds(&layouts[0])? / seconds(row)?);
            write!(
                f,
                "\n{:width$}  {:>7}  {:>11}  {:>8}  {:>11}  {:>15}  {:>11.1}  {}",
                row.layout,
                cell(row.seconds, 3),
                cell(Some(row.predicted_seconds), 3),
                cell(speed_up(|row| row.seconds), 2),
                cell(speed_up(|row| Some(row.predicted_seconds)), 2),
                cell(row.images_per_minute, 1),
                row.predicted_images_per_minute,
                row.verdict()
            )?;
        }
        let mut failures = layouts.iter().filter_map(|row| Some((&row.layout, row.error.as_ref()?)));
        failures.try_for_each(|(layout, error)| write!(f, "\n\n{layout} failed: {error}"))
    }
}
