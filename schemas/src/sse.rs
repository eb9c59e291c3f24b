//! Decodes server-sent events. An event's data keeps its bytes exactly as they were sent.

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The fields of one event. Any of them may be absent, and then `data` is empty.
#[derive(Debug, Default, PartialEq)]
pub struct SseEvent {
    /// The id after which a client can resume the stream.
    pub id: Option<String>,
    /// The `event` field.
    pub name: Option<String>,
    /// How many milliseconds a client waits before it resumes the stream.
    pub retry_ms: Option<u64>,
    /// The `data` lines, joined by line feeds.
    pub data: Vec<u8>,
}

/// Extracts server-sent events from a body, however it is split into chunks.
#[derive(Default)]
pub struct SseDecoder {
    line: Vec<u8>,
    event: SseEvent,
    follows_carriage_return: bool,
}

impl SseDecoder {
    /// Returns each event that `chunk` completes. Comments, such as keep-alives, are skipped.
    pub fn feed(&mut self, chunk: &[u8]) -> Vec<SseEvent> {
        let mut events = Vec::new();
        for piece in chunk.split_inclusive(|byte| b"\r\n".contains(byte)) {
            let follows_carriage_return =
                std::mem::replace(&mut self.follows_carriage_return, piece.ends_with(b"\r"));
            match piece {
                b"\n" if follows_carriage_return => {}
                [rest @ .., b'\r' | b'\n'] => {
                    self.line.extend(rest);
                    events.extend(self.end_line());
                }
                _ => self.line.extend(piece),
            }
        }
        events
    }

    /// Like [`Self::feed`], but returns only the data, and skips the events that have none.
    pub fn feed_data(&mut self, chunk: &[u8]) -> Vec<Vec<u8>> {
        self.feed(chunk)
            .into_iter()
            .map(|event| event.data)
            .filter(|data| !data.is_empty())
            .collect()
    }

    /// Returns the size of the unfinished event. The caller must enforce a limit on it.
    pub fn buffered_bytes(&self) -> usize {
        let id_bytes = self.event.id.as_ref().map_or(0, String::len);
        let name_bytes = self.event.name.as_ref().map_or(0, String::len);
        self.line.len() + id_bytes + name_bytes + self.event.data.len()
    }

    /// Adds the line's field to the current event. A blank line ends that event.
    fn end_line(&mut self) -> Option<SseEvent> {
        let line = std::mem::take(&mut self.line);
        if line.is_empty() {
            let mut event = std::mem::take(&mut self.event);
            // Each data line was followed by a line feed, and the last is not part of the data.
            event.data.pop();
            return (event != SseEvent::default()).then_some(event);
        }
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line);
        let colon = line.iter().position(|byte| *byte == b':')?;
        let value = &line[colon + 1..];
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match &line[..colon] {
            b"id" => self.event.id = Some(String::from_utf8_lossy(value).into_owned()),
            b"event" => self.event.name = Some(String::from_utf8_lossy(value).into_owned()),
            b"retry" => self.event.retry_ms = str::from_utf8(value).ok()?.parse().ok(),
            b"data" => {
                self.event.data.extend(value);
                self.event.data.push(b'\n');
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_event_without_data_keeps_its_id_and_name() {
        let body = b": keep-alive\n\nevent: gap\nid: 7\nretry: 50\ndata:\n\n";
        let expected = SseEvent {
            id: Some("7".to_owned()),
            name: Some("gap".to_owned()),
            retry_ms: Some(50),
            data: Vec::new(),
        };
        assert_eq!(SseDecoder::default().feed(body), [expected]);
        assert!(SseDecoder::default().feed_data(body).is_empty());
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(300))]

        #[test]
        fn events_survive_any_line_ending_and_any_chunk_size(
            events in prop::collection::vec("[ a-zé:]{1,8}(\n[ a-z]{0,8}){0,2}", 0..5),
            ending in "\n|\r|\r\n",
            size in 1..20_usize,
        ) {
            let write = |event: &String| {
                format!(": note\nid: 1\ndata: {}\n\n", event.replace('\n', "\ndata: "))
            };
            let body = events.iter().map(write).collect::<String>().replace('\n', &ending);
            let mut decoder = SseDecoder::default();
            let chunks = body.as_bytes().chunks(size);
            let read: Vec<_> = chunks.flat_map(|chunk| decoder.feed_data(chunk)).collect();
            prop_assert_eq!(read, events.into_iter().map(String::into_bytes).collect::<Vec<_>>());
            prop_assert_eq!(decoder.buffered_bytes(), 0);
        }
    }
}
