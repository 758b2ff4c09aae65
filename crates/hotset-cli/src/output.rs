//! Results go to stdout and everything else to stderr. Neither panics when its reader has gone.

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};

/// Prints a line of the result, and gives an `io::Result`.
macro_rules! show {
    ($($line:tt)*) => {{
        use std::io::Write as _;
        writeln!(std::io::stdout(), $($line)*)
    }};
}

/// Prints a line about progress, placement or speed.
macro_rules! note {
    ($($line:tt)*) => {{
        use std::io::Write as _;
        let _ = std::io::stderr().write_all((format!($($line)*) + "\n").as_bytes());
    }};
}

pub(crate) use {note, show};

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// A bar for long work, which shows only at a terminal.
pub fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left");
    ProgressBar::no_length().with_style(style.expect("the template is valid"))
}
