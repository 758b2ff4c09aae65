use std::io::{self, IsTerminal};

use anyhow::{Result, bail};
use hotset::Message;
use rustyline::{DefaultEditor, error::ReadlineError};

use super::generate::{SamplingArgs, show_stream};
use crate::{
    input::{Text, TextArgs},
    load::ModelArgs,
    output::note,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT", help_heading = None::<&str>)]
    system: Option<String>,
    #[command(flatten)]
    text: TextArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

/// Where the user's turns come from.
enum User {
    Once(Option<String>),
    Lines(Text),
    Terminal(Box<DefaultEditor>),
}

impl User {
    fn next_turn(&mut self) -> Result<Option<String>> {
        match self {
            Self::Once(text) => Ok(text.take()),
            Self::Lines(lines) => lines.line()?.transpose(),
            Self::Terminal(editor) => match editor.readline("> ") {
                Err(ReadlineError::Eof | ReadlineError::Interrupted) => Ok(None),
                line => {
                    let line = line?;
                    editor.add_history_entry(&line)?;
                    Ok(Some(line))
                }
            },
        }
    }
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let mut user = match args.text.read()? {
        Some(text) => User::Once(Some(text)),
        None if io::stdin().is_terminal() => User::Terminal(Box::new(DefaultEditor::new()?)),
        None => User::Lines(Text::stdin()),
    };
    let session = args.sampling.open(&args.model, matches!(user, User::Once(_)))?;
    if !session.model.tokenizer()?.has_chat_template() {
        bail!(
            "this model has no chat template; use an instruction-tuned model, or `hotset generate`"
        );
    }
    let at_terminal = matches!(user, User::Terminal(_));
    if at_terminal {
        note!("/new starts over, and Ctrl-D ends");
    }

    let opening: Vec<Message> = args.system.into_iter().map(Message::system).collect();
    let mut messages = opening.clone();
    while let Some(turn) = user.next_turn()? {
        if at_terminal && turn.trim() == "/new" {
            messages.clone_from(&opening);
            continue;
        }
        if turn.trim().is_empty() && !matches!(user, User::Once(_)) {
            continue;
        }
        messages.push(Message::user(turn));
        match session.apply(session.model.chat(&messages)).start() {
            Ok(mut stream) => {
                messages.push(Message::assistant(show_stream(&session.model, &mut stream, json)?))
            }
            // A turn that does not fit need not cost the conversation.
            Err(error) if at_terminal => {
                note!("error: {error}; that turn was left out, and /new starts over");
                messages.pop();
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
