//! A conversation to token ids, such that what people write stays text.

use aho_corasick::{AhoCorasick, MatchKind};
use hotset_format::TokenKind;
use serde::Serialize;

use crate::{Error, Result, Tokenizer, template};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// A turn of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// The user's turn.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// The model's turn.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

impl Tokenizer {
    /// Whether [`Self::encode_chat`] has a template to work from.
    pub fn has_chat_template(&self) -> bool {
        self.0.text.chat_template.is_some()
    }

    /// The ids that prompt the model for its next turn.
    ///
    /// They are those of `transformers`, except that only the template can write special tokens:
    /// in a message, their text is ordinary text.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let source = self.0.text.chat_template.as_deref().ok_or(Error::NoTemplate)?;
        let render = |messages| template::render(source, &self.0.text.named_tokens, messages);
        let tokens = self.0.bpe.tokens.iter();
        let special = tokens.filter(|(text, kind)| {
            matches!(kind, TokenKind::Control | TokenKind::Unknown) && !text.is_empty()
        });
        let build = || {
            let mut builder = AhoCorasick::builder();
            builder
                .match_kind(MatchKind::LeftmostLongest)
                .build(special.map(|token| &token.0))
                .map_err(Error::tokenizer)
        };
        let special = self.0.special.get_or_init(build).as_ref().map_err(Error::clone)?;
        let written = || messages.iter().flat_map(|message| [&message.role, &message.content]);
        if !written().any(|text| special.is_match(text)) {
            return self.encode(&render(messages)?, false);
        }

        // Break up the special tokens in the messages with a mark, and render. Those still whole
        // are the template's. Between them, take the marks out and encode as plain text.
        let used: std::collections::HashSet<char> =
            written().flat_map(|text| text.chars()).chain(source.chars()).collect();
        let mark = ('\u{f0000}'..='\u{10ffff}').find(|mark| !used.contains(mark));
        let mark = mark
            .ok_or_else(|| Error::Template("a message has every private-use character".into()))?;
        let defuse = |text: &str| {
            let mut defused = String::new();
            special.replace_all_with(text, &mut defused, |_, token, out| {
                out.extend(token.chars().flat_map(|letter| [mark, letter]).skip(1));
                true
            });
            defused
        };
        let marked: Vec<_> =
            messages.iter().map(|m| Message::new(defuse(&m.role), defuse(&m.content))).collect();
        let rendered = render(&marked)?;

        let encoder = self.encoder_for(&rendered.replace(mark, ""))?;
        let (mut ids, mut encoded, mut start) = (Vec::new(), 0, 0);
        let end = rendered.len()..rendered.len();
        for token in special.find_iter(&rendered).map(|found| found.range()).chain([end]) {
            let between = &rendered[start..token.start];
            if between.contains(mark) {
                encoder.encode(&rendered[encoded..start], false, &mut ids)?;
                encoder.encode(&between.replace(mark, ""), true, &mut ids)?;
                encoded = token.start;
            }
            start = token.end;
        }
        encoder.encode(&rendered[encoded..], false, &mut ids)?;
        Ok(ids)
    }
}
