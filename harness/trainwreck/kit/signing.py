"""Kept only for users' cases that were written against release 0.1.0. New cases use `quotes`."""

from typing import Any

from trainwreck.kit.quotes import QuoteTask, quote_task
from trainwreck.kit.script import Arguments


class Signing(QuoteTask):
    share_signed = QuoteTask.share_with_author


def signing(args: Arguments, tokenizer: Any, count: int) -> Signing:
    return Signing(**vars(quote_task(args, tokenizer, count)))
