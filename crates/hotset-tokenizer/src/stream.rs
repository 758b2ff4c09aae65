//! Decoding a token at a time.

use crate::Tokenizer;

/// Turns tokens into text as they arrive.
///
/// It holds back the bytes of an unfinished character, and text that may be the start of a stop
/// string, so the pieces always add up to what decoding everything at once would give.
pub struct TextStream {
    tokenizer: Tokenizer,
    stops: Vec<String>,
    unfinished: Vec<u8>,
    text: String,
    /// How much of `text` the last call returned.
    delivered: usize,
    /// Whether the next text is the first, whose leading space the encoder added.
    at_start: bool,
    stopped: bool,
}

impl TextStream {
    /// A stream that continues `prompt`, and ends before the first of `stops`.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], stops: &[String]) -> Self {
        const ROOM: usize = 256;
        let mut stream = Self {
            tokenizer: tokenizer.clone(),
            stops: Vec::new(),
            unfinished: Vec::with_capacity(ROOM),
            text: String::with_capacity(ROOM + stops.iter().map(String::len).max().unwrap_or(0)),
            delivered: 0,
            at_start: tokenizer.0.bpe.space_prefix,
            stopped: false,
        };
        prompt.iter().for_each(|&id| _ = stream.push(id));
        stream.stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        stream
    }

    /// Keeps a space that the text starts with, where decoding would take the encoder's own off.
    pub fn keeping_first_space(self) -> Self {
        Self { at_start: false, ..self }
    }

    /// Adds a token, and returns the text that is now certain.
    pub fn push(&mut self, id: u32) -> &str {
        self.text.drain(..std::mem::take(&mut self.delivered));
        let bpe = &self.tokenizer.0.bpe;
        let Some(token) = bpe.tokens.get(id as usize).filter(|_| !self.stopped) else { return "" };
        bpe.alphabet.read(token, &mut self.unfinished);
        if !self.unfinished.is_empty()
            && std::mem::take(&mut self.at_start)
            && self.unfinished[0] == b' '
        {
            self.unfinished.remove(0);
        }

        let mut left = self.unfinished.len();
        for chunk in self.unfinished.utf8_chunks() {
            self.text.push_str(chunk.valid());
            left -= chunk.valid().len();
            let may_finish =
                str::from_utf8(chunk.invalid()).err().is_none_or(|e| e.error_len().is_none());
            if !(may_finish && left == chunk.invalid().len()) {
                self.text.push(char::REPLACEMENT_CHARACTER);
                left -= chunk.invalid().len();
            }
        }
        self.unfinished.drain(..self.unfinished.len() - left);

        let text = self.text.as_str();
        if let Some(start) = self.stops.iter().filter_map(|stop| text.find(stop.as_str())).min() {
            self.text.truncate(start);
            self.unfinished.clear();
            (self.stopped, self.delivered) = (true, start);
        } else {
            let starts_a_stop =
                |at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[*at..]));
            self.delivered =
                text.char_indices().map(|(at, _)| at).find(starts_a_stop).unwrap_or(text.len());
        }
        &self.text[..self.delivered]
    }

    pub(crate) fn decode(mut self, ids: &[u32]) -> String {
        let mut text = String::new();
        ids.iter().for_each(|&id| text.push_str(self.push(id)));
        text + self.finish()
    }

    /// Whether a stop string has appeared.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Returns what was held back, once no more tokens will come.
    pub fn finish(&mut self) -> &str {
        self.text.drain(..self.delivered);
        if !self.unfinished.is_empty() {
            self.text.push(char::REPLACEMENT_CHARACTER);
            self.unfinished.clear();
        }
        self.delivered = self.text.len();
        &self.text
    }
}
