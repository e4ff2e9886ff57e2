//! The flags of vLLM-Omni and SGLang for which Omni has something near, turned into Omni's own.

use anyhow::{Context, Result, bail, ensure};
use clap::ArgMatches;
use clap::parser::ValueSource;
use serde::Deserialize;

use super::cluster::MAX_DEGREE;
use super::peer::{Names, is_on, value};

pub const SWITCHES: Names = &["use-hsdp use-fsdp-inference", "enable-cfg-parallel"];

pub const OPTIONS: Names = &[
    "hsdp-shard-size hsdp-shard-dim",
    "hsdp-replicate-size hsdp-replicate-dim",
    "allgather-degree kv-gather-degree",
    "sp-degree",
    "diffusion-quantization-config quantization-config",
];

/// The flags of Omni's that stand for those in `matches`. Each stand-in adds one of the `notices`.
pub fn translate(matches: &ArgMatches, notices: &mut Vec<String>) -> Result<Vec<String>> {
    let mut translation = Translation { matches, notices, flags: Vec::new() };
    translation.degrees()?;
    translation.quantization()?;
    Ok(translation.flags)
}

struct Translation<'a> {
    matches: &'a ArgMatches,
    notices: &'a mut Vec<String>,
    flags: Vec<String>,
}

/// What Omni can follow of `--diffusion-quantization-config`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct QuantizationConfig {
    method: String,
    activation_scheme: Option<String>,
    ignored_layers: Option<Vec<String>>,
    gguf_model: Option<String>,
}

impl Translation<'_> {
    fn degrees(&mut self) -> Result<()> {
        let (mut ulysses, mut ring) = (self.degree("ulysses_degree"), self.degree("ring_degree"));
        let mut cfg = self.degree("cfg_parallel_size");
        if let Some(gather @ 2..) = self.count("allgather-degree")? {
            ensure!(ring == 1, "--allgather-degree and --ring both divide the keys and values; remove one of them");
            ring = gather;
            self.stand_in(&format!("--allgather-degree {gather}"), &[("ring", ring.to_string())]);
        }
        if let Some(total) = self.count("sp-degree")?.filter(|&total| total != ulysses * ring) {
            ensure!(
                ulysses == 1 && total.is_multiple_of(ring),
                "--sp-degree {total} is not --ulysses-degree times --ring-degree; remove it"
            );
            ulysses = total / ring;
            self.stand_in(&format!("--sp-degree {total}"), &[("usp", ulysses.to_string())]);
        }
        if is_on(self.matches, "enable-cfg-parallel")? && cfg == 1 {
            cfg = 2;
            self.stand_in("--enable-cfg-parallel", &[("cfg-parallel-size", cfg.to_string())]);
        }
        self.hsdp(ulysses * ring * cfg * self.degree("tensor_parallel_size"))
    }

    /// HSDP shards the weights over the ranks that the other degrees make, which are `replica_ranks`, or else over
    /// ranks of its own. Omni's `-tp` always takes ranks of its own, so it can stand in only for the second.
    fn hsdp(&mut self, replica_ranks: usize) -> Result<()> {
        let (shards, replicas) = (self.count("hsdp-shard-size")?, self.count("hsdp-replicate-size")?.unwrap_or(1));
        if !is_on(self.matches, "use-hsdp")? {
            if shards.unwrap_or(1) * replicas > 1 {
                self.notices.push("ignoring --hsdp-shard-size and --hsdp-replicate-size without --use-hsdp".into());
            }
            return Ok(());
        }
        if self.degree("tensor_parallel_size") > 1 {
            self.notices
                .push("--use-hsdp: the other degrees are kept, and -tp divides the weights in its place".into());
            return Ok(());
        }
        if replica_ranks > 1 {
            self.notices.push(
                "--use-hsdp: the other degrees are kept, and it shards no weights over their ranks; what does not fit \
                 on a GPU is streamed from host memory, and -tp divides the weights"
                    .into(),
            );
            return Ok(());
        }
        let stated = self.degree("data_parallel_size");
        ensure!(
            replicas == stated || replicas.min(stated) == 1,
            "--hsdp-replicate-size {replicas} and -dp {stated} both give the replicas; remove one of them"
        );
        let replicas = replicas.max(stated);
        let gpus = self.matches.get_one::<usize>("num_gpus").copied();
        let shards = shards.or(gpus.map(|gpus| gpus / replicas)).unwrap_or(1);
        ensure!(
            gpus.is_none_or(|gpus| gpus == shards * replicas),
            "--hsdp-shard-size times --hsdp-replicate-size must be --num-gpus; change one of them"
        );
        self.stand_in(
            "--use-hsdp",
            &[("tensor-parallel-size", shards.to_string()), ("data-parallel-size", replicas.to_string())],
        );
        Ok(())
    }

    fn quantization(&mut self) -> Result<()> {
        const FLAG: &str = "--diffusion-quantization-config";
        const REMEDY: &str = "use --quantization with --quantization-exempt, or --transformer for quantised weights";
        let given = value(self.matches, "diffusion-quantization-config");
        let Some(text) = given.filter(|text| !text.eq_ignore_ascii_case("none")) else { return Ok(()) };
        let config: QuantizationConfig =
            serde_json::from_str(text).with_context(|| format!("{FLAG} is not supported as given; {REMEDY}"))?;
        let (method, ignored) = (config.method.to_lowercase(), config.ignored_layers.unwrap_or_default());
        let is_dynamic = config.activation_scheme.is_none_or(|scheme| scheme == "dynamic");
        let mut flags = match (method.as_str(), config.gguf_model) {
            ("fp8" | "int8", None) if is_dynamic => vec![("quantization", method.clone())],
            ("gguf", Some(file)) if ignored.is_empty() => vec![("transformer", file)],
            _ => bail!("{FLAG} can be dynamic fp8 or int8, or gguf with its `gguf_model`; {REMEDY}"),
        };
        if !ignored.is_empty() {
            // A name without dots, such as `img_mlp`, means that module in every block.
            let pattern = |name: &String| if name.contains('.') { name.clone() } else { format!("*.{name}") };
            flags.push(("quantization-exempt", ignored.iter().map(pattern).collect::<Vec<_>>().join(",")));
        }
        for (flag, new) in &flags {
            let id = flag.replace('-', "_");
            let is_given = self.matches.value_source(&id) == Some(ValueSource::CommandLine);
            let agrees = || self.matches.get_raw(&id).into_iter().flatten().all(|old| old.eq_ignore_ascii_case(new));
            ensure!(!is_given || agrees(), "{FLAG} and --{flag} disagree; remove one of them");
        }
        self.stand_in(FLAG, &flags);
        Ok(())
    }

    fn stand_in(&mut self, theirs: &str, ours: &[(&str, String)]) {
        let shown: Vec<_> = ours.iter().map(|(flag, value)| format!("--{flag} {value}")).collect();
        self.notices.push(format!("{theirs} runs as {}, the nearest that Omni has", shown.join(" ")));
        self.flags.extend(ours.iter().map(|(flag, value)| format!("--{flag}={value}")));
    }

    /// One of Omni's own degrees.
    fn degree(&self, id: &str) -> usize {
        self.matches.get_one(id).copied().unwrap_or(1)
    }

    /// A peer's number of ranks. -1 leaves it to be worked out.
    fn count(&self, name: &str) -> Result<Option<usize>> {
        let parse = |text: &str| text.parse().ok().filter(|count| (1..=MAX_DEGREE).contains(count));
        let Some(text) = value(self.matches, name).filter(|text| *text != "-1") else { return Ok(None) };
        let count =
            parse(text).with_context(|| format!("--{name} must be a number of ranks, from 1 to {}", MAX_DEGREE))?;
        Ok(Some(count as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::super::Command;
    use super::super::tests::{NO_FILE, parse_words};

    fn parse(line: &str) -> (Result<String, String>, Vec<String>) {
        let (outcome, notices) = parse_words(line.split_whitespace(), &[], NO_FILE);
        let settings = |command| match command {
            Command::Serve(serve) => format!("{:?} {}", serve.engine, serve.shutdown_timeout),
            other => format!("{other:?}"),
        };
        (outcome.map(settings), notices)
    }

    #[test]
    fn a_peers_flags_become_the_nearest_of_ours_with_a_notice() {
        let cases = [
            ("--use-hsdp --hsdp-shard-size 4", "-tp 4 -dp 1"),
            ("--use-hsdp --hsdp-shard-size 2 --hsdp-replicate-size 3", "-tp 2 -dp 3"),
            ("--use-hsdp --hsdp-shard-size -1 --hsdp-replicate-size 2 --num-gpus 8", "--num-gpus 8 -tp 4 -dp 2"),
            ("--use-fsdp-inference true --num-gpus 2", "--num-gpus 2 -tp 2 -dp 1"),
            ("--use-hsdp --usp 4 --hsdp-shard-size 4", "--usp 4"),
            ("--hsdp-shard-size 4", ""),
            ("--usp 2 --ring 1 --allgather-degree 3", "--usp 2 --ring 3"),
            ("--sp-degree 4 --ring-degree 2", "--usp 2 --ring 2"),
            ("--enable-cfg-parallel -- a/b", "a/b --cfg-parallel-size 2"),
            ("--dit-cpu-offload false --model-path a/b", "a/b"),
            ("--diffusion-attention-config.per_role.cross.backend TORCH_SDPA", ""),
            (r#"-q fp8 --quantization-config {"method":"fp8","activation_scheme":"dynamic"}"#, "-q fp8"),
            (
                r#"--diffusion-quantization-config {"method":"int8","ignored_layers":["img_mlp","layers.0"]}"#,
                "-q int8 --quantization-exempt *.img_mlp,layers.0",
            ),
            (
                r#"--diffusion-quantization-config {"method":"gguf","gguf_model":"a/b/c.gguf"}"#,
                "--transformer a/b/c.gguf",
            ),
            ("generate cat --allgather-degree 2", "generate cat --ring 2"),
            ("plan --allgather-degree 2", "plan --ring 2"),
        ];
        for (theirs, ours) in cases {
            let (settings, notices) = parse(theirs);
            assert_eq!((settings, notices.len()), (Ok(parse(ours).0.unwrap()), 1), "{theirs}: {notices:?}");
        }
    }

    #[test]
    fn other_spellings_and_idle_values_need_no_notice() {
        let cases = [
            ("--model-path a/b --tp-size 2 --dp-size 3", "a/b -tp 2 -dp 3"),
            ("--transformer-path a --text-encoder-path b --vae-path c", "--transformer a --text-encoder b --vae c"),
            ("--transformer-weights-path a --http-graceful-shutdown-timeout 5", "--transformer a --shutdown-timeout 5"),
            ("--sp-degree 4 --ulysses-degree 2 --ring-degree 2", "--usp 2 --ring 2"),
            ("--usp 8 --allgather-degree 1 --use-hsdp=false --enable-cfg-parallel False", "--usp 8"),
            ("plan --model-path a/b", "plan a/b"),
            ("doctor --use-hsdp", "doctor"),
        ];
        for (theirs, ours) in cases {
            assert_eq!(parse(theirs), (Ok(parse(ours).0.unwrap()), Vec::new()), "{theirs}");
        }
    }

    #[test]
    fn what_has_no_stand_in_is_refused() {
        let cases = [
            ("--allgather-degree 2 --ring 2", "remove one"),
            ("--allgather-degree 0", "--allgather-degree must be a number of ranks"),
            ("--sp-degree 4 --usp 3", "--sp-degree 4 is not"),
            ("--use-hsdp --hsdp-shard-size 4 --num-gpus 2", "must be --num-gpus"),
            ("--use-hsdp --hsdp-replicate-size 3 --num-gpus 2", "must be --num-gpus"),
            ("--use-hsdp=maybe", "true or false"),
            (r#"--quantization-config {"method":"fp8","activation_scheme":"static"}"#, "dynamic fp8"),
            (r#"--quantization-config {"method":"fp8","weight_block_size":[1,2]}"#, "`weight_block_size`"),
            (r#"--quantization-config {"method":"fp8"} -q int8"#, "disagree"),
        ];
        for (line, expected) in cases {
            let outcome = parse(line).0;
            assert!(outcome.as_ref().is_err_and(|message| message.contains(expected)), "{line}: {outcome:?}");
        }
    }
}
