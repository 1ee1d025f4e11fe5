// Moving through a grid of photo cards by keyboard. The review page and the studio both use it.

// The card that an arrow key leads to: the next in reading order, or the nearest in the line above or below.
export function neighbour(cards, card, arrow) {
  const index = cards.indexOf(card);
  const ahead = ["ArrowRight", "ArrowDown"].includes(arrow) ? cards.slice(index + 1) : cards.slice(0, index).reverse();
  if (["ArrowLeft", "ArrowRight"].includes(arrow)) return ahead[0];
  const top = ahead.find((other) => other.offsetTop !== card.offsetTop)?.offsetTop;
  const offset = (other) => Math.abs(other.offsetLeft - card.offsetLeft);
  return ahead.filter((other) => other.offsetTop === top).sort((a, b) => offset(a) - offset(b))[0];
}

// A block of cards is one stop for Tab: the photo that last had the focus.
export function makeTabStop(card) {
  for (const picture of card.parentElement.querySelectorAll(".picture")) picture.tabIndex = card.contains(picture) ? 0 : -1;
}

