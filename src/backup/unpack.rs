//! Copies a file to this machine, decompressed. Its first bytes tell what it is, whatever its name says.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use hyper::body::Bytes;
use indicatif::ProgressBar;
use ring::digest::{self, SHA256};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::pipe;

use super::archive::Archive;
use crate::redis::Form;

/// The ends of the names of compressed files.
const ENDINGS: [&str; 7] = [".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2", ".lz4"];
/// A file that was compressed, and then again by whatever shipped it.
const MOST_LAYERS: usize = 3;
/// Enough for the mark of a tar archive.
const HEAD: u64 = 512;
const TAIL: u64 = 64 << 10;
/// How many bytes follow the 0xFF that ends a dump: its sum, and from a pipe also the 40 that end a transfer.
const DUMP_ENDS: [usize; 2] = [8, 48];
const BUFFER: usize = 256 << 10;

/// What neither a server nor a decompressor reads: where its mark is, the mark, and what to say.
const OTHERS: [(usize, &[u8], &str); 9] = [
    (257, b"ustar", "a tar archive; unpack it, and give the folder"),
    (0, b"PK\x03\x04", "a ZIP archive; unpack it, and give the folder"),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7-Zip archive; unpack it, and give the folder"),
    (0, b"age-encryption.org/", "encrypted with age; decrypt it first"),
    (0, b"-----BEGIN AGE", "encrypted with age; decrypt it first"),
    (0, b"-----BEGIN PGP", "encrypted with PGP; decrypt it first"),
    (0, b"Salted__", "encrypted with OpenSSL; decrypt it first"),
    (0, b"\x89LZO", "compressed with lzop; decompress it first"),
    (0, b"\xff\x06\0\0sNaPpY", "compressed with Snappy; decompress it first"),
];

/// A name as it was before the file was compressed.
pub fn plain_name(name: &str) -> &str {
    let stem = ENDINGS.iter().find_map(|ending| {
        let (stem, end) = name.split_at_checked(name.len().checked_sub(ending.len())?)?;
        end.eq_ignore_ascii_case(ending).then_some(stem)
    });
    stem.map_or(name, plain_name)
}

/// Copies the file at `path` into `to`, and gives the sum of what is stored.
pub async fn fetch(archive: &Archive, path: &str, to: &Path, bar: &ProgressBar) -> Result<String> {
    let (mut sender, receiver) = pipe()?;
    let (arriving, to) = (File::from(receiver.into_blocking_fd()?), to.to_owned());
    let unpacking = tokio::task::spawn_blocking(move || unpack(arriving, &to));
    let mut sum = digest::Context::new(&SHA256);
    bar.set_position(0);
    let take = async |piece: Bytes, size| {
        sum.update(&piece);
        bar.set_length(size);
        bar.inc(piece.len() as u64);
        sender.write_all(&piece).await.is_ok()
    };
    archive.download(path, take).await?;
    drop(sender);
    unpacking.await??;
    Ok(hex::encode(sum.finish()))
}

/// How a server is to load the file at `path`, which was called `name`. Fails with what it is, if none can.
pub fn form(path: &Path, name: &str) -> Result<Form> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let (mut head, mut tail) = (vec![0; HEAD.min(length) as usize], vec![0; TAIL.min(length) as usize]);
    file.read_exact_at(&mut head, 0)?;
    file.read_exact_at(&mut tail, length.saturating_sub(TAIL))?;
    let starts = |marks: &[&str]| marks.iter().any(|mark| head.starts_with(mark.as_bytes()));
    if starts(&["REDIS", "VALKEY"]) {
        // An append-only file starts as an RDB file does. Loaded as one, it would lose its later writes in silence.
        let has_commands = tail.windows(3).any(|bytes| bytes == b"\r\n$") || tail.ends_with(b"\r\n");
        let ends_as_a_dump = DUMP_ENDS.iter().any(|back| tail.iter().rev().nth(*back) == Some(&0xff));
        let is_dump = ends_as_a_dump && !has_commands && !name.to_lowercase().ends_with(".aof");
        return Ok(if is_dump { Form::Rdb } else { Form::AppendOnly });
    }
    if starts(&["#TS:"]) || matches!(head[..], [b'*', b'0'..=b'9', ..]) {
        return Ok(Form::AppendOnly);
    }
    let other = OTHERS.iter().find(|(at, mark, _)| head.get(*at..).is_some_and(|rest| rest.starts_with(mark)));
    let is_text = head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    match other {
        Some((.., what)) => bail!("it is {what}"),
        None if head.is_empty() => bail!("it is empty, so a server cannot load it"),
        None if is_text => {
            bail!("it is text, and neither an RDB file nor an append-only file, so a server cannot load it")
        }
        None => {
            bail!("it is neither an RDB file nor an append-only file, so a server cannot load it. Is it encrypted?")
        }
    }
}

fn unpack(arriving: File, to: &Path) -> Result<()> {
    let damaged = |error: io::Error| anyhow!("it is damaged: {error}");
    let unwritten =
        |error| anyhow!("cannot unpack it into {}: {error}. Point TMPDIR at a disk with room", to.display());
    let mut reader: Box<dyn Read> = Box::new(arriving);
    for _ in 0..MOST_LAYERS {
        reader = decompressed(reader).map_err(damaged)?;
    }
    let (mut file, mut buffer) = (File::create(to).map_err(unwritten)?, vec![0; BUFFER]);
    while let length @ 1.. = reader.read(&mut buffer).map_err(damaged)? {
        file.write_all(&buffer[..length]).map_err(unwritten)?;
    }
    Ok(())
}

/// Takes off one layer of compression, if there is one.
fn decompressed(mut reader: Box<dyn Read>) -> io::Result<Box<dyn Read>> {
    let mut mark = Vec::new();
    reader.by_ref().take(6).read_to_end(&mut mark)?;
    let whole = BufReader::with_capacity(BUFFER, Cursor::new(mark.clone()).chain(reader));
    Ok(match mark[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // The parallel tool starts with a frame that is to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(whole)?;
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => Box::new(lzma_rust2::XzReader::new(whole, true)),
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(whole)),
        [0x04, 0x22, 0x4d, 0x18, ..] => Box::new(Lz4Frames(lz4_flex::frame::FrameDecoder::new(whole))),
        _ => Box::new(whole),
    })
}

/// Its decoder ends with each frame, and a file can have several.
struct Lz4Frames<R: BufRead>(lz4_flex::frame::FrameDecoder<R>);

impl<R: BufRead> Read for Lz4Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.0.read(buffer)?;
            if length > 0 || buffer.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(length);
            }
        }
    }
}
