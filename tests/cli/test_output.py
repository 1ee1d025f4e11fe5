import contextlib
import os

import pytest

from nhlora_hf.cli import output


@pytest.mark.parametrize("say", [output.say, output.say_json])
def test_a_reader_that_leaves_ends_the_command_quietly(say, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    # Closing the stream flushes it, as the interpreter does at exit.
    with os.fdopen(writer, "w") as stream, contextlib.redirect_stdout(stream), pytest.raises(SystemExit, match="141"):
        say("cat")
    assert capsys.readouterr().err == ""
