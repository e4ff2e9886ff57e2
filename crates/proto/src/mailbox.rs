//! The short cut by which a rank on the orchestrator's host returns pictures: a file in memory that both map.
//!
//! A message's bytes are copied four times between the two processes, which takes 2 to 4 ms for 1024x1024 pixels. Those in a mailbox
//! are written by the device, and read where they lie. It holds one picture at a time, and any other travels in its message.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memmap2::{MmapMut, MmapOptions};
use prost::bytes::Bytes;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, getrlimit};

use crate::worker::from_worker::Kind;
use crate::worker::{Decoded, FromWorker};

/// A call to `Attach` that has this key asks for a mailbox. The reply then has its [path](Mailbox::path) under the same key.
pub const KEY: &str = "omni-mailbox";
/// A larger picture takes far longer to draw than to send. On a GPU, the rank pins all these bytes.
const MOST_PIXELS: u64 = 2048 * 2048;
/// Where the file has the byte that says whether it is full. The rank sets that, and the orchestrator clears it.
const FLAG: u64 = 3 * MOST_PIXELS;

/// Either end of one rank's mailbox.
pub struct Mailbox {
    file: File,
    pixels: MmapMut,
}

impl Mailbox {
    /// The orchestrator's end of a new mailbox.
    pub fn create() -> io::Result<Arc<Self>> {
        // Going past this limit would end the process, rather than return an error.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit <= FLAG) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = File::from(memfd_create("omni-mailbox", MemfdFlags::CLOEXEC)?);
        file.set_len(FLAG + 1)?;
        Self::map(file).map(Arc::new)
    }

    /// Where a child of this process can [open](Self::open) the mailbox.
    pub fn path(&self) -> io::Result<String> {
        // In a PID namespace, `/proc` may list this process under another PID than `getpid` returns.
        Ok(format!("/proc/{}/fd/{}", fs::read_link("/proc/self")?.display(), self.file.as_raw_fd()))
    }

    /// The rank's end.
    pub fn open(path: &str) -> io::Result<Self> {
        Self::map(File::options().read(true).write(true).open(path)?)
    }

    fn map(file: File) -> io::Result<Self> {
        // SAFETY: the file never shrinks. The rank writes the pixels only while the flag is clear, and the orchestrator reads them only
        // between the message that announces them and its clearing of the flag.
        #[allow(unsafe_code)]
        let pixels = unsafe { MmapOptions::new().len(FLAG as usize).map_mut(&file) }?;
        Ok(Self { file, pixels })
    }

    /// Where the rank may write a picture. It has no bytes while the mailbox is full.
    pub fn space(&mut self) -> &mut [u8] {
        if self.is_full().unwrap_or(true) { &mut [] } else { &mut self.pixels }
    }

    fn is_full(&self) -> io::Result<bool> {
        let mut flag = [0];
        self.file.read_exact_at(&mut flag, FLAG).map(|()| flag != [0])
    }

    /// Marks the mailbox as full. The rank must do so before it reports a picture that it wrote to the [space](Self::space).
    pub fn fill(&self) -> io::Result<()> {
        self.file.write_all_at(&[1], FLAG)
    }

    /// Gives the mailbox's pixels to a `message` whose finished picture has none. The mailbox is full until they are dropped.
    pub fn collect(self: &Arc<Self>, message: &mut FromWorker) {
        if let Some(Kind::Decoded(Decoded { width, height, rgb, .. })) = &mut message.kind
            && let pixels @ 1..=MOST_PIXELS = u64::from(*width) * u64::from(*height)
            && rgb.is_empty()
            && self.is_full().unwrap_or(false)
        {
            *rgb = Bytes::from_owner(Contents(self.clone())).slice(..3 * pixels as usize);
        }
    }
}

struct Contents(Arc<Mailbox>);

impl AsRef<[u8]> for Contents {
    fn as_ref(&self) -> &[u8] {
        &self.0.pixels
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        // If the mailbox stays full, later pictures are only slower.
        self.0.file.write_all_at(&[0], FLAG).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pixels that the `orchestrator` has for a message with `rgb`, whose picture has these `sides`.
    fn collected(orchestrator: &Arc<Mailbox>, [width, height]: [u32; 2], rgb: &[u8]) -> Bytes {
        let decoded = Decoded { width, height, rgb: rgb.to_vec().into(), ..Decoded::default() };
        let mut message = FromWorker { kind: Some(Kind::Decoded(decoded)) };
        orchestrator.collect(&mut message);
        let Some(Kind::Decoded(decoded)) = message.kind else { unreachable!() };
        decoded.rgb
    }

    #[test]
    fn there_is_no_space_until_the_last_copy_of_a_picture_is_dropped() {
        let orchestrator = Mailbox::create().unwrap();
        let mut rank = Mailbox::open(&orchestrator.path().unwrap()).unwrap();
        for value in [1, 2] {
            rank.space()[..30].fill(value);
            rank.fill().unwrap();
            assert!(rank.space().is_empty());
            let whole = collected(&orchestrator, [5, 2], &[]);
            let part = whole.slice(3..6);
            assert_eq!(whole, vec![value; 30]);
            assert_eq!(collected(&orchestrator, [1, 1], &[7; 3]), vec![7; 3]);
            drop(whole);
            assert!(rank.space().is_empty());
            drop(part);
        }
    }

    #[test]
    fn only_a_picture_that_was_written_and_fits_is_collected() {
        let orchestrator = Mailbox::create().unwrap();
        let mut rank = Mailbox::open(&orchestrator.path().unwrap()).unwrap();
        let space = rank.space().len();
        assert!(collected(&orchestrator, [1, 1], &[]).is_empty());
        let bytes = |sides| rank.fill().map(|()| collected(&orchestrator, sides, &[]).len()).unwrap();
        assert_eq!([[2048, 2048], [2048, 2049], [u32::MAX; 2], [0, 9]].map(bytes), [space, 0, 0, 0]);
    }
}
