use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::{Cli, output::show};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    // Through a buffer, since the generator panics when its reader has gone.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "hotset", &mut script);
    if json {
        show!("{}", json!({"script": String::from_utf8(script)?}))?;
    } else {
        io::stdout().write_all(&script)?;
    }
    Ok(())
}
