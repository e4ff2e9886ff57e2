//! Decoding or encoding one image on several ranks, exactly: each takes a horizontal strip.
//!
//! A rank's feature maps hold its own rows and a halo of one row from each neighbour. Operations on single pixels keep
//! the halo right by themselves. A plain convolution gets it wrong, so the neighbours then swap their edge rows, in place.
//! What depends on the whole image is gathered: GroupNorm's moments, and attention's keys and values.

use std::cell::Cell;
use std::ops::Range;

use omni_backend::{Attention, Backend, Conv, FeatureMap, GroupNorm, Packing, Result, Tensor};

use crate::{ExchangeId, Group, Rank, Share, split};

type Map<B> = FeatureMap<<B as Backend>::Tensor>;

/// This rank's part in decoding or encoding an image, with the operations that need the other parts.
pub struct Strip<'a, B: Backend> {
    rank: &'a Rank<B>,
    group: Group,
    /// The size of the latents. Every map is this times a power of two.
    height: usize,
    width: usize,
    /// The latest swap of edge rows. It waits to travel with the next moments, unless something else needs the halo first.
    swap: Cell<ExchangeId>,
}

impl<'a, B: Backend> Strip<'a, B> {
    /// Runs `network` on a strip of `x` on each rank of `group`. The first gets the whole result.
    ///
    /// `x` is `scale` times as large as the latents: 1 for a decoder. Strips are cut between rows of the latents.
    pub fn run<E: From<omni_backend::Error>>(
        rank: &'a Rank<B>,
        group: Group,
        x: &Map<B>,
        scale: usize,
        network: impl FnOnce(&Self, Map<B>) -> std::result::Result<Map<B>, E>,
    ) -> std::result::Result<Option<Map<B>>, E> {
        let (height, width) = (x.height / scale, x.width / scale);
        let Some(group) = group.first(height) else { return Ok(None) };
        let strip = Self { rank, group, height, width, swap: Cell::default() };
        let (own, (above, below)) = (group.share(height), strip.halos());
        let result = network(&strip, rows(x, own.start * scale - above..own.end * scale + below))?;
        Ok(strip.gather(result)?)
    }

    /// The rank, for operations that need no other strip. They find the halos filled.
    pub fn rank(&self) -> Result<&'a Rank<B>> {
        self.rank.wait_for(self.swap.get()).map(|()| self.rank)
    }

    fn backend(&self) -> Result<&B> {
        Ok(&self.rank()?.backend)
    }

    /// A convolution of side 1 or 3.
    pub fn conv(&self, x: &Map<B>, conv: &Conv<B::Tensor>, residual: Option<&B::Tensor>) -> Result<Map<B>> {
        if conv.side == 1 {
            return self.backend()?.conv(x, conv, residual);
        }
        let (above, below) = self.halos();
        let out = self.backend()?.conv_for_rows(x, conv, residual, above..x.height - below)?;
        self.swap_edges(&out);
        Ok(out)
    }

    /// A convolution of side 3 and stride 2, with zeros beyond the right and bottom edges only.
    pub fn downsample(&self, x: Map<B>, conv: &Conv<B::Tensor>) -> Result<Map<B>> {
        // Its result is the odd rows and columns of the same convolution with stride 1.
        let full = self.without_halo(&self.backend()?.conv(&{ x }, conv, None)?);
        let (channels, precision, (above, below)) = (full.values.cols(), full.values.precision(), self.halos());
        let (height, width) = (above + full.height / 2 + below, full.width / 2);
        let odd = |x: B::Tensor, run: usize| x.reshape(2 * run).slice_cols(run..2 * run);
        let odd_rows = self.backend()?.concat(&[odd(full.values, full.width * channels)], precision)?;
        let out = FeatureMap { values: self.backend()?.empty(height * width, channels, precision)?, height, width };
        self.backend()?.copy(&[(self.without_halo(&out).values, odd(odd_rows, channels))])?;
        self.swap_edges(&out);
        Ok(out)
    }

    /// Nearest-neighbour doubling, and then a convolution of side 3.
    pub fn upsample(&self, x: Map<B>, conv: &Conv<B::Tensor>) -> Result<Map<B>> {
        // The halo is doubled too. Its outer half is not needed, and its inner half has all its neighbours and so is right.
        Ok(self.without_halo(&self.backend()?.upsampled_conv(x, conv)?))
    }

    /// Normalisation by the whole image's statistics.
    pub fn group_norm(&self, x: &Map<B>, norm: &GroupNorm<B::Tensor>) -> Result<Map<B>> {
        let pixels = self.height * self.scale(x) * x.width;
        let moments = self.rank.backend.moments(&self.without_halo(x).values, pixels)?;
        let moments = self.rank.all_reduce(self.group, moments)?;
        Ok(x.with(self.backend()?.group_norm(&x.values, &moments, norm)?))
    }

    /// Attention with one head over the whole image, for a map whose channels are `[queries | keys | values]`.
    pub fn attention(&self, qkv: &Map<B>) -> Result<B::Tensor> {
        let size = qkv.values.cols() / 3;
        let own = self.without_halo(qkv).values.slice_cols(size..3 * size);
        let share = Share { own, total: self.height, rows_each: self.scale(qkv) * qkv.width };
        let kv = self.rank.all_gather(self.group, &[share])?.remove(0);
        self.backend()?.attention(&Attention {
            q: qkv.values.slice_cols(0..size),
            k: kv.slice_cols(0..size),
            v: kv.slice_cols(size..2 * size),
            head_size: size,
            queries: &Packing::new([qkv.values.rows()]),
            keys: &Packing::new([kv.rows()]),
            causal: false,
        })
    }

    /// Has the halo of `x` filled with the neighbours' edge rows, by the time that it is next read.
    fn swap_edges(&self, x: &Map<B>) {
        let (me, last, (above, below)) = (self.group.me, x.height - 1, self.halos());
        // For each neighbour: the row that it needs, and the halo that it fills.
        let up = (above > 0).then(|| (me - 1, 1, 0));
        let neighbours = up.into_iter().chain((below > 0).then(|| (me + 1, last - 1, last)));
        let row = |index| rows(x, index..index + 1).values;
        let sends = neighbours.clone().map(|(member, edge, _)| (member, row(edge)));
        self.swap.set(self.rank.enclose(self.group, sends, neighbours.map(|(member, _, halo)| (member, row(halo)))));
    }

    fn gather(&self, x: Map<B>) -> Result<Option<Map<B>>> {
        let (group, scale, own) = (self.group, self.scale(&x), self.without_halo(&x));
        if group.size == 1 {
            return Ok(Some(own));
        }
        if group.me > 0 {
            self.rank.exchange(group, [(0, own.values)], [])?;
            return self.rank.wait().map(|()| None);
        }
        let values = self.rank.backend.empty(self.height * scale * x.width, x.values.cols(), x.values.precision())?;
        let whole = FeatureMap { values, height: self.height * scale, width: x.width };
        let place = |member| {
            let share = split(self.height, group.size, member);
            rows(&whole, share.start * scale..share.end * scale).values
        };
        self.rank.exchange(group, [], group.others().map(|member| (member, place(member))))?;
        self.rank.backend.copy(&[(place(0), own.values)])?;
        self.rank.wait()?;
        Ok(Some(whole))
    }

    /// The halo's rows above and below.
    fn halos(&self) -> (usize, usize) {
        (usize::from(self.group.me > 0), usize::from(self.group.me + 1 < self.group.size))
    }

    fn without_halo(&self, x: &Map<B>) -> Map<B> {
        let (above, below) = self.halos();
        rows(x, above..x.height - below)
    }

    /// How many times larger than the latents `x` is.
    fn scale(&self, x: &Map<B>) -> usize {
        x.width / self.width
    }
}

fn rows<T: Tensor>(x: &FeatureMap<T>, rows: Range<usize>) -> FeatureMap<T> {
    let values = x.values.slice_rows(rows.start * x.width..rows.end * x.width);
    FeatureMap { values, height: rows.len(), width: x.width }
}
