//! The dual-stream block of FLUX and Qwen-Image (Esser et al., "Scaling Rectified Flow Transformers", 2024). Image and text
//! each have an attention and an MLP of their own, and meet only inside attention.

use omni_backend::{Backend, RopePairs};

use super::{AttentionSpec, FeedForward, Normed, Output, Projection, ResidualStream, SelfAttention, Slot};
use crate::Result;
use crate::weights::Weights;

/// Where each sublayer's shift, scale and gate start among a stream's six modulation vectors.
const ATTENTION: usize = 0;
const MLP: usize = 3;

/// The names of one stream's layers in diffusers' attention module.
struct Names {
    qkv: [&'static str; 3],
    norms: [&'static str; 2],
    out: &'static str,
}

const IMAGE: Names = Names { qkv: ["to_q", "to_k", "to_v"], norms: ["norm_q", "norm_k"], out: "to_out.0" };
const TEXT: Names = Names {
    qkv: ["add_q_proj", "add_k_proj", "add_v_proj"],
    norms: ["norm_added_q", "norm_added_k"],
    out: "to_add_out",
};

/// What differs between the dual-stream blocks of two models. Each pair is the image's and then the text's.
pub(crate) struct DualStreamSpec<'a, B: Backend> {
    pub heads: usize,
    pub head_size: usize,
    /// The epsilon of every norm.
    pub eps: f32,
    /// Whether attention's layers have biases.
    pub bias: bool,
    pub modulations: [Slot; 2],
    pub mlp_names: [&'a str; 2],
    /// Builds an MLP from the weights under its name.
    pub mlp: &'a dyn Fn(&Weights<'_, B>) -> Result<FeedForward<B>>,
    /// Whether nothing reads the text after this block's attention, so that the rest of its layers are left out.
    pub text_ends: bool,
}

pub(crate) struct DualStreamBlock<B: Backend> {
    image: StreamLayers<B>,
    text: StreamLayers<B>,
    /// Whether the text's layers after attention are [minor](Backend::as_minor) work.
    text_is_minor: bool,
    /// Whether both streams' weights for those layers are resident, so that minor work can run [concurrently](Backend::concurrently).
    is_resident: bool,
}

impl<B: Backend> DualStreamBlock<B> {
    pub fn new(weights: &Weights<'_, B>, spec: &DualStreamSpec<'_, B>) -> Result<Self> {
        let stream = |index: usize, weights: &Weights<'_, B>, names: &Names, ends: bool| -> Result<_> {
            let attention = AttentionSpec {
                width: spec.heads * spec.head_size,
                heads: spec.heads,
                kv_heads: spec.heads,
                head_size: spec.head_size,
                qkv: names.qkv,
                qkv_bias: spec.bias,
                norms: Some(names.norms),
                eps: spec.eps,
                pairs: RopePairs::Adjacent,
                out: (!ends).then_some(names.out),
                out_bias: spec.bias,
            };
            if ends {
                weights.at("attn").skip(names.out);
                weights.skip(spec.mlp_names[index]);
            }
            Ok(StreamLayers {
                modulation: spec.modulations[index],
                eps: spec.eps,
                attention: SelfAttention::new(&weights.at("attn"), &attention)?,
                mlp: (!ends).then(|| (spec.mlp)(&weights.at(spec.mlp_names[index]))).transpose()?,
            })
        };
        let image = stream(0, weights, &IMAGE, false)?;
        let text = stream(1, &weights.text_stream(), &TEXT, spec.text_ends)?;
        let has_sums = weights.policy.topology.tensor().size > 1;
        let is_resident = image.are_resident() && text.are_resident();
        Ok(Self { image, text, text_is_minor: !has_sums && !spec.text_ends, is_resident })
    }

    /// What attention reads from the `image` stream.
    pub fn image_input<'s, 'a>(&self, image: &'s mut ResidualStream<'a, B>) -> Normed<'s, 'a, B> {
        self.image.normed(image, ATTENTION)
    }

    pub fn forward(&self, [image, text]: [&mut ResidualStream<'_, B>; 2]) -> Result<()> {
        let backend = image.context().backend();
        backend.expect_major_rows(image.tokens.packing.rows());
        let mut outputs = SelfAttention::jointly([
            (&self.image.attention, self.image_input(image)),
            (&self.text.attention, self.text.normed(text, ATTENTION)),
        ])?;
        self.text.finish(text, outputs.remove(1));
        self.image.finish(image, outputs.remove(0));
        // The text's few tokens fit into the gaps of the image's layers, up to the next block's norm. Failing that they come
        // first, and may so hide the transfer of the image's heads between ranks. Text in chunks waits for the next read.
        let text_is_minor = self.text_is_minor && !image.tokens.are_chunked() && !text.tokens.are_chunked();
        let may_overlap = text_is_minor && self.is_resident;
        (text.may_overlap, image.may_overlap) = (may_overlap, may_overlap);
        if may_overlap || text.tokens.are_chunked() {
            return Ok(());
        }
        if text_is_minor { backend.as_minor(|| text.catch_up()) } else { text.catch_up() }
    }
}

/// One stream's half of a block.
struct StreamLayers<B: Backend> {
    modulation: Slot,
    eps: f32,
    attention: SelfAttention<B>,
    /// `None` if the stream ends in this block's attention.
    mlp: Option<FeedForward<B>>,
}

impl<B: Backend> StreamLayers<B> {
    fn normed<'s, 'a>(&self, stream: &'s mut ResidualStream<'a, B>, sublayer: usize) -> Normed<'s, 'a, B> {
        stream.modulated(self.eps, self.modulation, [sublayer, sublayer + 1])
    }

    /// Adds attention's `output` to the stream, and then the MLP's.
    fn finish(&self, stream: &mut ResidualStream<'_, B>, output: Output<B>) {
        let Some(mlp) = &self.mlp else { return };
        stream.add_gated(output, self.modulation, ATTENTION + 2);
        let output = mlp.forward(self.normed(stream, MLP));
        stream.add_gated(output, self.modulation, MLP + 2);
    }

    /// Whether the weights that [`finish`](Self::finish) uses are [resident](Projection::is_resident).
    fn are_resident(&self) -> bool {
        let out = self.attention.share.iter().flat_map(|share| &share.out);
        out.chain(self.mlp.iter().flat_map(FeedForward::projections)).all(Projection::is_resident)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::HashSet;
    use std::rc::Rc;

    use omni_backend::{Cost, DryRun, DryTensor, Message, Operation, Precision, Tensor, Transport};
    use omni_core::{DiffusionParallelConfig as Config, Quantization};
    use omni_parallel::{Rank, Tokens};

    use super::*;
    use crate::adapters::Adapters;
    use crate::checkpoint::Dummy;
    use crate::layers::{Context, ModulationLayers, ModulationSpec};
    use crate::weights::Policy;

    const HEADS: usize = 4;
    const WIDTH: usize = 32 * HEADS;

    /// Links that note the rows of each rotary table that is sent. No other message is in f32 and as wide as a head.
    struct Links(DryRun, Rc<RefCell<Vec<usize>>>);

    impl Transport<DryTensor> for Links {
        fn exchange(
            &self,
            sends: Vec<Message<DryTensor>>,
            receives: Vec<Message<DryTensor>>,
        ) -> omni_backend::Result<()> {
            let tables = sends.iter().filter(|(_, x)| (x.precision(), x.cols()) == (Precision::Full, WIDTH / HEADS));
            self.1.borrow_mut().extend(tables.map(|(_, x)| x.rows()));
            self.0.exchange(sends, receives)
        }

        fn wait_for_all_but(&self, latest: usize) -> omni_backend::Result<()> {
            self.0.wait_for_all_but(latest)
        }
    }

    /// What a block costs a member of a Ulysses group of so many `members`, with a text of so many tokens. Also returns the
    /// rows of each rotary table that the member sends.
    fn run_a_block(dry: DryRun, members: usize, text_tokens: usize, is_streamed: bool) -> (Cost, Vec<usize>) {
        let (source, tables) = (Dummy::new(), Rc::<RefCell<_>>::default());
        let links = Box::new(Links(dry.clone(), tables.clone()));
        let rank = Rank::new(dry.clone(), links, Config { ulysses_degree: members, ..Config::SINGLE }, 0);
        let weights = Weights::loose(&source, Policy::new(rank.topology, &Quantization::default()).unwrap(), &dry);
        let weights = if is_streamed { weights.streamed() } else { weights }.block(0);
        let six = ModulationSpec { vectors: 6, used: 6, silu: true };
        let spec = DualStreamSpec {
            heads: HEADS,
            head_size: WIDTH / HEADS,
            eps: 0.0,
            bias: true,
            modulations: [ModulationLayers::new(WIDTH, true).add(&weights, "modulation", six); 2],
            mlp_names: ["image", "text"],
            mlp: &|weights| FeedForward::gelu(weights, ["up", "down"], WIDTH, 8 * WIDTH),
            text_ends: false,
        };
        let block = DualStreamBlock::new(&weights, &spec).unwrap();
        let spread = |length| Tokens::spread(rank.topology, [[length]]);
        let text = Tokens::common(rank.topology, [text_tokens]).unwrap_or_else(|| spread(text_tokens));
        let [mut image, mut text] = [spread(64), text].map(|tokens| {
            let (rows, cx) = (tokens.packing.rows(), Context::new(&rank, tokens.packing.clone(), [&Adapters::NONE]));
            let [x, modulation] =
                [(rows, WIDTH), (1, 6 * WIDTH)].map(|(rows, cols)| dry.tensor(rows, cols, Precision::Model));
            ResidualStream::packed(cx, x, tokens, dry.tensor(rows, WIDTH / HEADS, Precision::Full), modulation)
        });
        let run = || {
            block.forward([&mut image, &mut text])?;
            image.catch_up_with(&mut text).and_then(|()| image.catch_up())
        };
        (dry.measure(run).unwrap().1, tables.take())
    }

    /// A GPU has other kernels for minor work and beside an exchange, which round differently.
    #[test]
    fn the_texts_layers_are_minor_work_whether_or_not_they_are_streamed() {
        // With Ulysses, the projection of a text that is not common joins the image's last wave.
        let plain = [(1, 8, 4), (2, 8, 4), (4, 8, 4), (4, 400, 3)].map(|case| (false, case));
        // A staggered projection of the image is minor too. It has the shape of a common text's.
        for (staggers, (members, text_tokens, minor_layers)) in
            plain.into_iter().chain([(true, (4, 8, 4)), (true, (4, 400, 4))])
        {
            let dry = || if staggers { DryRun::staggering() } else { DryRun::new(true) };
            let [resident, streamed]: [HashSet<_>; 2] = [false, true].map(|is_streamed| {
                run_a_block(dry(), members, text_tokens, is_streamed).0.operations.into_iter().collect()
            });
            let is_minor = |own: &&Operation| matches!(own, Operation::Linear { is_minor: true, .. });
            assert_eq!(resident.iter().filter(is_minor).count(), minor_layers, "{members} {text_tokens}");
            assert_eq!(resident, streamed);
        }
    }

    #[test]
    fn of_a_common_texts_weights_a_rank_reads_the_output_layer_and_its_share_of_the_rest() {
        let squares =
            |text_tokens| run_a_block(DryRun::new(true), 4, text_tokens, false).0.weights_read / (WIDTH * WIDTH) as f64;
        assert_eq!([squares(400), squares(8)], [20.0 + 20.0, 20.0 + 1.0 + 19.0 / 4.0]);
    }

    #[test]
    fn a_rotary_table_is_sent_only_if_its_tokens_are() {
        let tables = |members, text_tokens| run_a_block(DryRun::new(true), members, text_tokens, false).1;
        assert_eq!([tables(4, 400), tables(4, 8), tables(2, 400)], [vec![16; 3], vec![16; 3], vec![]]);
    }
}
