//! Measurements, since a virtual machine's reported caches can be wrong or shared with strangers.

use std::{
    hint::black_box,
    io::{self, Write},
    path::Path,
    sync::{
        Barrier,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use crate::os::{HUGE_PAGE, Region, open_uncached, pin_to, read_at};

/// The rate, in bytes a second, at which `cpus` together reread `bytes`, each its own share.
///
/// `read` passes over one share once, with the widest loads at hand. The result is the median of
/// several passes that take about `duration` in all.
pub fn read_bandwidth(
    cpus: &[usize],
    bytes: usize,
    duration: Duration,
    read: impl Fn(&[u8]) -> i32 + Sync,
) -> io::Result<f64> {
    // Enough to dwarf the cost of reading the clock.
    const BYTES_PER_SAMPLE: usize = 4 << 20;
    let share = (bytes / cpus.len()).max(1);
    let regions: Vec<Region> =
        cpus.iter().map(|_| Region::dense(share)).collect::<Result<_, _>>()?;
    let ready = Barrier::new(cpus.len());
    let measure = |cpu: usize, mut region: Region| {
        pin_to(cpu);
        region.fill(1);
        ready.wait();
        let (start, repeats, mut rates) =
            (Instant::now(), BYTES_PER_SAMPLE.div_ceil(share), vec![]);
        while rates.len() < 3 || start.elapsed() < duration {
            let sample = Instant::now();
            (0..repeats).for_each(|_| _ = black_box(read(black_box(&region))));
            rates.push((repeats * share) as f64 / sample.elapsed().as_secs_f64());
        }
        median(&mut rates)
    };
    Ok(thread::scope(|scope| {
        let measure = &measure;
        let spawn = |(&cpu, region)| scope.spawn(move || measure(cpu, region));
        let threads: Vec<_> = cpus.iter().zip(regions).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("reading does not panic")).sum()
    }))
}

/// The rate, in bytes a second, at which a file in `folder` is read past the page cache.
pub fn disk_bandwidth(folder: &Path) -> io::Result<f64> {
    const CHUNK: usize = 8 << 20;
    let (mut file, mut buffer) = (tempfile::NamedTempFile::new_in(folder)?, Region::dense(CHUNK)?);
    // Varied, so that a compressing file system stores it all.
    buffer.iter_mut().zip(1u64..).for_each(|(byte, at)| {
        *byte = (at.wrapping_mul(at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
    });
    (0..32).try_for_each(|_| file.write_all(&buffer))?;
    file.as_file().sync_all()?;
    file_bandwidth(file.path(), Duration::from_millis(300))
}

/// The same for an existing file, which a few threads read in turn for about `duration`.
pub fn file_bandwidth(path: &Path, duration: Duration) -> io::Result<f64> {
    const READERS: usize = 4;
    let (file, next, start) = (open_uncached(path)?, AtomicU64::new(0), Instant::now());
    let chunks = file.metadata()?.len().div_ceil(HUGE_PAGE as u64).max(1);
    let read = || {
        let (mut buffer, mut bytes) = (Region::dense(HUGE_PAGE)?, 0);
        while start.elapsed() < duration {
            let chunk = next.fetch_add(1, Ordering::Relaxed) % chunks;
            bytes += read_at(&file, &mut buffer, chunk * HUGE_PAGE as u64)?;
            // A virtual disk can be twice as fast where no one looks at what it has read.
            black_box(buffer.iter().step_by(64).fold(0, |all, byte| all ^ byte));
        }
        Ok(bytes)
    };
    let bytes: io::Result<usize> = thread::scope(|scope| {
        let readers: [_; READERS] = std::array::from_fn(|_| scope.spawn(read));
        readers.into_iter().map(|reader| reader.join().expect("reading does not panic")).sum()
    });
    Ok(bytes? as f64 / start.elapsed().as_secs_f64())
}

/// The middle of `values`, which is sorted as a side effect.
pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
